"""Decides when an optimizer's rounds start and end."""

import threading
from collections.abc import Callable
from typing import ClassVar

import torch

from roundel import _core
from roundel._compat.torch import current_task, never_compiled, queue_callback
from roundel._core import CollectiveError, Defer
from roundel._objects import broadcast_object
from roundel.torch._structures import broadcast_gradients
from roundel.torch._training import agreement, give_way
from roundel.torch._training.accumulation import Accumulation, Progress
from roundel.torch._training.options import Options
from roundel.torch._training.overlap import Overlap
from roundel.torch._training.parameters import WatchedParameters
from roundel.torch._training.passes import report_end_to
from roundel.torch._training.round import Round
from roundel.torch._training.snapshots import Snapshot
from roundel.torch._training.totals import Totals


class Reducer:
    """Makes one optimizer's gradients final by the end of backward, or else in step().

    It is called by one thread at a time: the program's, or autograd's while the program waits. Only
    with parameters on both the CPU and a GPU do two threads call the accumulation hooks at once.
    """

    # The last pass that ran some optimizer's round here while other ranks joined it from step().
    # Autograd numbers the passes for the whole process, so shutdown() need not reset it.
    _uneven_task: ClassVar[int | None] = None

    def __init__(self, optimizer: torch.optim.Optimizer, options: Options, passes: int) -> None:
        self.parameters = WatchedParameters(optimizer, options, self)
        self.accumulation = Accumulation(self.parameters, passes)
        self.tasks: set[int] = set()
        self._totals = Totals(self.parameters)
        self._carry = self.parameters.carry
        self._hook_lock = threading.Lock()  # held for all that a hook does beyond its parameter

        self._overlap: Overlap | None = None
        self._new_gradient: torch.Tensor | None = None  # about to get one, having had none
        self._round: Round | None = None
        self._gave_way: Snapshot | None = None
        self._has_announced = False
        self._has_stepped = False
        self._reduced_in: int | None = None  # the pass that ran the last round since the last step
        self._rank_to_follow: int | None = None
        self._first: torch.Tensor | None = None  # the first to accumulate in the last pass
        _core.lead_from_this_thread()

    def before_accumulation(self, param: torch.Tensor) -> None:
        if self._round is not None and self._gave_way is None:
            with self._hook_lock:
                self._make_way_for(param)
        if self._totals.snapshot is not None and not self._carry.is_active:
            with self._hook_lock:
                self._totals.before_accumulation()
        if self._carry.is_active:
            self._carry.before_accumulation(param)
        if param.grad is None:
            self._new_gradient = param

    def after_accumulation(self, param: torch.Tensor) -> None:
        if current_task() not in self.tasks:
            with self._hook_lock:
                self._enter_pass(param)
        if self._carry.is_active:
            self._carry.after_accumulation(param)
        if self._overlap is not None:
            index = self._overlap.advance(param, param is self._new_gradient)
            self._new_gradient = None
            if index is not None:
                self._open_round().send_bucket(index, False)

    def end_pass(self) -> None:
        if self._overlap is not None:
            self._overlap.advance(None, False)
            self._overlap = None
        if self.accumulation.pass_reduces():
            self.accumulation.end_with_round()
            self._open_round().send_after_backward()
            # Behind every other optimizer's end_pass(), so that all send before any waits.
            queue_callback(self._finish_after_backward)
        else:
            self.accumulation.add_pass()
            self._totals.forget()

    def cut_pass_short(self) -> None:
        self._overlap = None
        self.accumulation.release()
        self._totals.forget()
        if self._round is not None:
            self._round.cut_short()

    def lose_parameter(self) -> None:
        self.parameters.lose_one()

    def catch_up_with_optimizer(self) -> None:
        if self._round is None and self._refresh(self.parameters.refresh):
            self._totals.forget()

    def send_before_join(self) -> None:
        """Passes that ran no round belong to the step that the others are yet to take."""
        if self._round is None and self.accumulation.has_gradients():
            self.accumulation.release()
            self._open_round().send_before_join()

    def finish_before_join(self) -> None:
        """If the others need this member for something else first, the round waits in flight."""
        if self._round is None or self._finish(Defer.WHEN_ALL_BLOCKED) is not None:
            return
        if any(param.grad is not None and param.grad.is_sparse for param in self.parameters.all):
            raise CollectiveError(
                "join() cannot hand over this rank's unreduced sparse gradients, since the others "
                "wait for it elsewhere; call step() or zero_grad() first"
            )

    def finish_after_join(self) -> None:
        """A round still in flight has been followed by others, whose results take its place."""
        if self._round is not None:
            self._round = self._gave_way = self._overlap = None
            self.parameters.count_round()

    def copy_from(self, root: int) -> None:
        """Collective: take that rank's gradients, and its place in an accumulation."""
        parameters, name = self.parameters, f"{self.parameters.name()}.gradients"
        process_set = parameters.options.process_set
        own = self.accumulation.passes, self._totals.snapshot is None, parameters.known_sparse()
        passes, has_stepped, sparse = broadcast_object(own, root, name, process_set)
        parameters.adopt_sparse(sparse)
        broadcast_gradients(parameters.all, root, name, process_set)
        self.accumulation.passes, self._rank_to_follow = passes, None
        self.accumulation.release()
        self._totals.note(parameters.all, 0)
        if has_stepped:
            self.expect_new_gradients()

    def progress(self) -> Progress:
        totals = self._totals.snapshot
        if self._round is not None or self.accumulation.has_gradients():
            return Progress(self.accumulation.passes, True, False)
        are_totals = totals is not None and not totals.is_dropped()
        return Progress(0, are_totals, are_totals)

    def resume(self, progress: Progress) -> None:
        """Go on from gradients that a checkpoint has just put back."""
        self.catch_up_with_optimizer()
        self.expect_new_gradients()
        self.accumulation.accept_changes()
        if progress.are_totals:
            self._totals.note(self.parameters.all, 0)
        elif progress.is_pending:
            self.accumulation.add_pass()
        self.accumulation.go_on_from(progress.passes)

    @never_compiled
    def synchronize(self) -> None:
        """Unless the gradients are final, run a round as the end of a backward pass would."""
        self._settle()
        self.accumulation.accept_changes()
        if not self._totals.are_final():
            self._open_round().send_after_backward()
            self._finish_in_step()

    def finish_for_step(self, trusts_replaced: bool) -> None:
        """Take part in rounds until every member has reached step()."""
        self._settle()
        parameters, is_part_way = self.parameters, self.accumulation.is_part_way()
        plan, rates = parameters.plan(), agreement.rates_of(parameters.optimizer())
        growth = self.accumulation.close()
        # Clipping over several optimizers spreads one uneven round to all the others' gradients.
        leads = self._reduced_in is not None and self._reduced_in == Reducer._uneven_task
        while True:
            follows = self._rank_to_follow is not None
            report = self._totals.report(follows, trusts_replaced, growth not in (0, 1))
            self._open_round().send_from_step(report, rates, leads)
            last = self._finish_in_step(is_part_way)
            if last.all_stepping:
                break
            if is_part_way:
                give_way.refuse_scaler_out_of_step()
                is_part_way = False
        self._has_stepped = True
        if last.batches_differ:
            agreement.check_batches(plan)
        if last.reduced or self._rank_to_follow is not None:
            agreement.check_overflow(parameters.optimizer(), plan)
        if self._rank_to_follow is not None:
            name, process_set = f"{plan.name}.gradients", plan.options.process_set
            broadcast_gradients(plan.params, self._rank_to_follow, name, process_set)
            self._rank_to_follow = None
            self._totals.note(plan.params, 0)
        elif last.any_changed and not last.reduced:
            agreement.check_reduced_gradients(plan)
        if last.any_grown:
            agreement.check_unreduced_gradients(growth or 1.0, plan)
        if last.rates_differ:
            agreement.check_rates(rates, plan)

    def expect_new_gradients(self) -> None:
        self._totals.forget()
        self._reduced_in = None
        if self.parameters.owed:
            self.parameters.set_owed(set())
        if self._carry.is_active:
            for param in self.parameters.all:
                self._carry.note_step(param)

    def _settle(self) -> None:
        """End what backward passes have left open."""
        _core.lead_from_this_thread()
        if self._gave_way is not None:
            give_way.check_untouched(self._gave_way)
        if self._round is not None:
            self._round.cut_short()  # unless backward sent it whole, and gave way
            self._finish_in_step()
        self.tasks.clear()
        self._overlap = None
        self.accumulation.restart_count()
        if self._refresh(self.parameters.reclaim):
            self._totals.forget()

    def _refresh(self, refresh: Callable[[], bool]) -> bool:
        has_changed = refresh()
        if has_changed:
            self.accumulation.keep_frozen()
        return has_changed

    def _open_round(self) -> Round:
        if self._round is None:
            self._round = Round(self.parameters.plan())
        return self._round

    def _make_way_for(self, param: torch.Tensor) -> None:
        if self._round is None:  # the other thread has seen to it
            return
        if self._round.is_cut_short:
            self._finish(Defer.NEVER)
        elif self._round.has_sent(param):
            # Reentrant checkpointing accumulates twice into a shared parameter, here after its
            # bucket has left. The round has to end first; another follows.
            self.parameters.follow_totals()
            self._round.send_after_backward()
            self._finish_after_backward()

    def _enter_pass(self, first: torch.Tensor) -> None:
        if self._gave_way is not None:
            give_way.check_untouched(self._gave_way)
        if not self.tasks:
            self.accumulation.resume(first)
            self._totals.enter_pass(first)
        if first is not self._first:
            # Passes mostly start alike, so this one hook gives notice of an accumulation in time.
            self._first = first
            self.parameters.look_ahead_of(first)
        if self._round is None and (self._refresh(self.parameters.refresh) or not self._overlap):
            plan, sends = self.parameters.plan(), self.accumulation.pass_reduces()
            # A lone bucket cannot leave before the end, so there is nothing to keep track of.
            self._overlap = Overlap(plan, sends) if len(plan.buckets) > 1 else None
        report_end_to(self)

    @never_compiled
    def _finish_after_backward(self) -> None:
        self._reduced_in = current_task()
        finished = self._finish(Defer.WHEN_ALL_BLOCKED)
        if finished is None or finished.rank_to_follow is not None:
            Reducer._uneven_task = self._reduced_in
        if finished is None:
            self._gave_way = Snapshot(self.parameters.all)
            if not self._has_announced:
                give_way.announce()
                self._has_announced = True

    def _finish_in_step(self, is_part_way: bool = False) -> Round:
        is_routine = self._has_stepped and not is_part_way
        finished = self._finish(Defer.NEVER if is_routine else Defer.AS_LAST_RESORT)
        if finished is None and is_part_way:
            give_way.refuse_scaler_out_of_step()
        if finished is None and self._has_stepped:
            raise CollectiveError(
                "this rank called step() part-way through an accumulation, while another went on "
                "to a collective, as of SyncBatchNorm or logging, and each waits for the other. "
                "With uneven batches, call join() first and step() after it"
            )
        if finished is None:
            labels = [label for label, _ in self.parameters.named()]
            raise CollectiveError(
                f"{self.parameters.name()} cannot take its first step: every rank is waiting, and "
                f"not all of them for this optimizer. On rank {_core.placement().rank} it has "
                f"{len(labels)} parameter(s), of which '{labels[0]}' is first. Check that every "
                "rank builds the same model and makes the same calls. If two optimizers have the "
                "same parameter names, give them different ones, or wrap them with root_rank="
            )
        return finished

    def _finish(self, when: Defer) -> Round | None:
        """Return the round once it has ended, or None if the wait gave way."""
        current = self._open_round()
        try:
            if not current.finish(when):
                return None
        except CollectiveError:
            self._round = self._gave_way = self._overlap = None
            self._totals.forget()
            raise
        self._round = self._gave_way = self._overlap = None
        self.parameters.count_round()
        is_out_of_step = (self._totals.were_dropped and current.any_yielded) or (
            self.accumulation.was_dropped and current.any_joining
        )
        self._totals.were_dropped = self.accumulation.was_dropped = False
        if is_out_of_step:
            raise CollectiveError(
                "this rank cleared its gradients and ran backward() again, while another kept its "
                "own and went on to step() or join(), so they are not in the same step. Make the "
                "same calls on every rank; before join(), clear gradients that no step will use"
            )
        if current.reduced:
            self._rank_to_follow = current.rank_to_follow
            self._totals.note(current.plan.params, current.lost_share)
        elif self._rank_to_follow is None:
            self._rank_to_follow = current.rank_to_follow
        return current
