"""Decides when an optimizer's rounds start and end."""

import threading
import weakref
from collections.abc import Mapping
from typing import ClassVar

import torch

from roundel import _core
from roundel._core import CollectiveError, GiveWay
from roundel._process_sets import ProcessSet
from roundel.torch import _carry, _give_way
from roundel.torch._overlap import Overlap
from roundel.torch._parameters import Parameters
from roundel.torch._passes import current_task, queue_callback, report_end_to
from roundel.torch._round import Round, take_gradients_of


class Reducer:
    """Makes one optimizer's gradients final by the end of backward, or else in step().

    It is called by one thread at a time: the program's, or autograd's while the program waits. Only
    with parameters on both the CPU and a GPU do two threads call the accumulation hooks at once.
    """

    # The last pass that ran some optimizer's round here while other ranks joined it from step().
    _uneven_task: ClassVar[int | None] = None

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[torch.Tensor, str],
        passes_per_step: int,
        op: int,
        process_set: ProcessSet,
    ) -> None:
        self.parameters = Parameters(optimizer, names, op, process_set, self)
        self.tasks: set[int] = set()
        self._passes_per_step = passes_per_step
        self._takes_out_totals = _carry.applies(op, process_set)
        self._hook_lock = threading.Lock()  # held for all that a hook does beyond its parameter

        self._passes = 0
        self._overlap: Overlap | None = None
        self._new_gradient: torch.Tensor | None = None  # about to get one, having had none
        self._round: Round | None = None
        self._gave_way: _give_way.Snapshot | None = None
        self._has_announced = False
        self._has_stepped = False
        # Of the last round since the last step: what it left in .grad, and the pass that ran it.
        self._reduced: list[weakref.ref[torch.Tensor] | None] | None = None
        self._reduced_in: int | None = None
        self._rank_to_follow: int | None = None
        _core.lead_from_this_thread()

    def before_accumulation(self, param: torch.Tensor) -> None:
        if self._round is not None and self._gave_way is None:
            with self._hook_lock:
                self._make_way_for(param)
        if self._takes_out_totals:
            _carry.before_accumulation(param)
        if param.grad is None:
            self._new_gradient = param

    def after_accumulation(self, param: torch.Tensor) -> None:
        if current_task() not in self.tasks:
            with self._hook_lock:
                self._enter_pass()
        if self._takes_out_totals:
            _carry.after_accumulation(param)
        if self._overlap is not None:
            index = self._overlap.advance(param, param is self._new_gradient)
            self._new_gradient = None
            if index is not None:
                self._open_round().send_bucket(index, False)

    def end_pass(self) -> None:
        if self._overlap is not None:
            self._overlap.advance(None, False)
            self._overlap = None
        self._passes += 1
        if self._passes == self._passes_per_step:
            self._passes = 0
            self._open_round().send_after_backward()
            # Behind every other optimizer's end_pass(), so that all send before any waits.
            queue_callback(self._finish_after_backward)

    def cut_pass_short(self) -> None:
        self._overlap = self._reduced = None
        if self._round is not None:
            self._round.cut_short()

    def lose_parameter(self) -> None:
        self.parameters.lose_one()

    def finish_for_step(self) -> None:
        """Take part in rounds until every member has reached step()."""
        _core.lead_from_this_thread()
        if self._gave_way is not None:
            self._gave_way.check()
        if self._round is not None:
            self._round.cut_short()  # unless backward sent it whole, and gave way
            self._finish_in_step()
        self.tasks.clear()
        self._overlap = None
        passes, self._passes = self._passes, 0
        if self.parameters.refresh(reclaim=True) or passes:
            self._reduced = None
        # Clipping over several optimizers spreads one uneven round to all the others' gradients.
        leads = self._reduced_in is not None and self._reduced_in == Reducer._uneven_task
        while True:
            replaced = self._rank_to_follow is None and self._has_replaced_gradients()
            self._open_round().send_from_step(self._reduced is None, replaced, leads)
            finished = self._finish_in_step()
            if finished.all_stepping:
                break
            if passes:
                _give_way.refuse_scaler_out_of_step()
                passes = 0
        self._has_stepped = True
        if self._rank_to_follow is not None:
            take_gradients_of(self._rank_to_follow, self.parameters.plan())
            self._rank_to_follow = None
            self._note_reduced()

    def expect_new_gradients(self) -> None:
        self._reduced = self._reduced_in = None
        if self._takes_out_totals:
            for param in self.parameters.all:
                _carry.note_step(param)

    def _open_round(self) -> Round:
        if self._round is None:
            self._round = Round(self.parameters.plan())
        return self._round

    def _make_way_for(self, param: torch.Tensor) -> None:
        if self._round is None:  # the other thread has seen to it
            return
        if self._round.is_cut_short:
            self._finish(GiveWay.NEVER)
        elif self._round.has_sent(param):
            # Reentrant checkpointing accumulates twice into a shared parameter, here after its
            # bucket has left. The round has to end first; another follows.
            self._round.send_after_backward()
            self._finish_after_backward()

    def _enter_pass(self) -> None:
        if self._gave_way is not None:
            self._gave_way.check()
        if self._round is None and (self.parameters.refresh(reclaim=False) or not self._overlap):
            plan = self.parameters.plan()
            # A lone bucket cannot leave before the end, so there is nothing to keep track of.
            sends = self._passes + 1 == self._passes_per_step
            self._overlap = Overlap(plan, sends) if len(plan.buckets) > 1 else None
        report_end_to(self)

    def _finish_after_backward(self) -> None:
        self._reduced_in = current_task()
        finished = self._finish(GiveWay.IN_STALEMATE)
        if finished is None or finished.rank_to_follow is not None:
            Reducer._uneven_task = self._reduced_in
        if finished is None:
            self._gave_way = _give_way.Snapshot(self.parameters.all)
            if not self._has_announced:
                _give_way.announce()
                self._has_announced = True

    def _finish_in_step(self) -> Round:
        finished = self._finish(GiveWay.NEVER if self._has_stepped else GiveWay.IN_DEADLOCK)
        if finished is None:
            labels = [label for label, _ in self.parameters.named()]
            raise CollectiveError(
                f"{self.parameters.name()} cannot take its first step: every rank is waiting, and "
                f"not all of them for this optimizer. On rank {_core.placement().rank} it has "
                f"{len(labels)} parameters, from '{labels[0]}' to '{labels[-1]}'. Check that every "
                "rank builds the same model and makes the same calls. If two optimizers have the "
                "same parameter names, give them different ones, or wrap them with root_rank="
            )
        return finished

    def _finish(self, give_way: GiveWay) -> Round | None:
        """Return the round once it has ended, or None if the wait gave way."""
        current = self._open_round()
        try:
            if not current.finish(give_way):
                return None
        except CollectiveError:
            self._round = self._gave_way = self._overlap = self._reduced = None
            raise
        self._round = self._gave_way = self._overlap = None
        if current.reduced:
            self._rank_to_follow = current.rank_to_follow
            self._note_reduced()
        elif self._rank_to_follow is None:
            self._rank_to_follow = current.rank_to_follow
        return current

    def _note_reduced(self) -> None:
        self._reduced = [
            None if (gradient := param.grad) is None else weakref.ref(gradient)
            for param in self.parameters.all
        ]

    def _has_replaced_gradients(self) -> bool:
        for param, reduced in zip(self.parameters.all, self._reduced or (), strict=False):
            gradient = param.grad
            if gradient is not None and (reduced is None or reduced() is not gradient):
                return True
        return False
