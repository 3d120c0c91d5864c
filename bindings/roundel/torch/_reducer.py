"""Decides when an optimizer's rounds start and end."""

import hashlib
import weakref
from collections import Counter
from collections.abc import Mapping

import torch

from roundel import _core
from roundel._core import GiveWay
from roundel._process_sets import ProcessSet
from roundel.torch import _carry, _give_way
from roundel.torch._round import Plan, Round, take_gradients_of
from roundel.torch._watch import Watch, watch_of

# Private to PyTorch, but DistributedDataParallel and FSDP rest on the same three.
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback
_current_task = torch._C._current_graph_task_id
_current_node = torch._C._current_autograd_node

# How many optimizers with the same members and parameter names have had a first round.
_first_rounds: Counter[str] = Counter()


class Reducer:
    """Makes one optimizer's gradients final by the end of backward, or else in step().

    It is called by one thread at a time: the program's, or autograd's while the program waits.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[torch.Tensor, str],
        passes_per_step: int,
        op: int,
        process_set: ProcessSet,
    ) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._names = names
        self._passes_per_step = passes_per_step
        self._op = op
        self._process_set = process_set
        self._takes_out_totals = _carry.applies(op, process_set)
        self._as_owner = weakref.ref(self)

        self._params: list[torch.Tensor] = []
        self._watches: list[Watch] = []
        self._outline: list[int] = []
        self._has_lost = False
        self._name = ""
        self._plan: Plan | None = None
        self._bucket_of: dict[Watch, int] = {}

        self._tasks: set[int] = set()  # the backward passes under way, nested ones included
        self._passes = 0
        self._round: Round | None = None
        self._missing: list[set[Watch]] = []  # by bucket, in the pass that reduces
        self._complete_bucket: int | None = None
        self._gave_way: _give_way.Snapshot | None = None
        self._has_announced = False
        self._has_met = False
        self._is_reduced = False  # since the last step
        self._rank_to_follow: int | None = None
        self._follow_optimizer(claim=True)

    def named_params(self) -> list[tuple[str, torch.Tensor]]:
        pairs = enumerate(self._params)
        return [(self._names.get(param, f"parameter {index}"), param) for index, param in pairs]

    def name(self) -> str:
        """The same on every rank, whatever else each has wrapped, and in whatever order.

        It is fixed at first use, which is what tells optimizers with equal parameter names apart.
        Optimizers over the very same parameters share it.
        """
        if not self._name:
            known, identity = self._watches[0].round_names, tuple(map(id, self._params))
            if identity not in known:
                labels = [label for label, _ in self.named_params()]
                digest = hashlib.sha256(repr((self._process_set.ranks, labels)).encode())
                stem = f"DistributedOptimizer.{digest.hexdigest()[:8]}"
                _first_rounds[stem] += 1
                known[identity] = f"{stem}.{_first_rounds[stem]}"
            self._name = known[identity]
        return self._name

    def before_accumulation(self, watch: Watch, param: torch.Tensor) -> None:
        # Reentrant checkpointing accumulates twice into a shared parameter, maybe after its bucket
        # has left. The round has to end first; another follows.
        in_flight = self._round is not None and self._round.has_sent(self._bucket_of.get(watch, -1))
        if in_flight and self._gave_way is None:
            self._open_round().send_after_backward()
            self._finish_after_backward()
        if self._takes_out_totals:
            _carry.before_accumulation(param)

    def after_accumulation(self, watch: Watch, param: torch.Tensor) -> None:
        if _current_task() not in self._tasks:
            self._enter_pass()
        if self._takes_out_totals:
            _carry.after_accumulation(param)
        if not self._missing:
            return
        # A bucket leaves one hook late, when the program's own hooks are done with its gradients.
        index = self._bucket_of.get(watch)
        if self._complete_bucket not in (None, index):
            assert self._complete_bucket is not None
            self._open_round().send_bucket(self._complete_bucket, False)
            self._complete_bucket = None
        if index is not None and watch in self._missing[index]:
            self._missing[index].remove(watch)
            if not self._missing[index]:
                self._complete_bucket = index

    def finish_for_step(self) -> None:
        """Take part in rounds until every member has reached step()."""
        if self._gave_way is not None:
            self._gave_way.check()
        if self._round is not None:  # backward gave way, or was cut short by an exception
            self._open_round().send_after_backward()
            self._finish_in_step()
        self._tasks.clear()
        if self._follow_optimizer(claim=True) or self._passes:
            self._is_reduced = False
        self._passes = 0
        while True:
            self._open_round().send_from_step(not self._is_reduced)
            if self._finish_in_step().all_stepping:
                break
        if self._rank_to_follow is not None:
            take_gradients_of(self._rank_to_follow, self._current_plan())
            self._rank_to_follow = None

    def expect_new_gradients(self) -> None:
        self._is_reduced = False
        if self._takes_out_totals:
            for param in self._params:
                _carry.note_step(param)

    def lose_parameter(self) -> None:
        self._has_lost = True
        self._plan = None

    def _follow_optimizer(self, claim: bool) -> bool:
        """Catch up with added and unfrozen parameters, and say whether anything changed.

        With `claim`, also take back those that another optimizer has had since.
        """
        optimizer = self._optimizer()
        assert optimizer is not None
        groups = optimizer.param_groups
        # An id is even, so this tells both which parameters there are and which are frozen.
        outline = [id(param) + param.requires_grad for group in groups for param in group["params"]]
        if outline == self._outline and not (claim and self._has_lost):
            return False
        for watch in self._watches:
            if watch.owner is self._as_owner:
                watch.hand_to()
        self._params = list(dict.fromkeys(param for group in groups for param in group["params"]))
        self._watches = list(map(watch_of, self._params))
        for watch in self._watches:
            watch.hand_to(self._as_owner)
        self._outline, self._has_lost, self._plan = outline, False, None
        return True

    def _current_plan(self) -> Plan:
        if self._plan is None:
            trainable = [
                (label, param)
                for (label, param), watch in zip(self.named_params(), self._watches, strict=True)
                if param.requires_grad and watch.owner is self._as_owner
            ]
            plan = self._plan = Plan(self.name(), trainable, self._op, self._process_set)
            self._bucket_of = {
                watch_of(param): index
                for index, bucket in enumerate(plan.buckets)
                for param in bucket.params
            }
            if len(plan.buckets) > 1 or plan.takes_out_totals:
                for param in plan.params:
                    watch_of(param).look_ahead(param)
        return self._plan

    def _open_round(self) -> Round:
        if self._round is None:
            self._round = Round(self._current_plan())
        return self._round

    def _enter_pass(self) -> None:
        if self._gave_way is not None:
            self._gave_way.check()
        if self._round is None:
            self._follow_optimizer(claim=False)
            if self._plan is None or not self._missing:
                self._expect_gradients()
        self._end_with_this_task()

    def _expect_gradients(self) -> None:
        buckets = self._current_plan().buckets
        self._missing, self._complete_bucket = [], None
        # A lone bucket cannot leave before the end, so there is nothing to keep track of.
        if len(buckets) > 1 and self._passes + 1 == self._passes_per_step:
            self._missing = [set() for _ in buckets]
            for watch, index in self._bucket_of.items():
                self._missing[index].add(watch)

    def _end_with_this_task(self, *_gradients: object) -> None:
        task = _current_task()
        if task not in self._tasks:
            self._tasks.add(task)
            _queue_callback(self._end_pass)

    def _end_pass(self) -> None:
        outer_node = _current_node()
        if outer_node is not None:
            # This was a pass within a node of another, as reentrant checkpointing runs them.
            outer_node.register_hook(self._end_with_this_task)
            return
        self._tasks.clear()
        self._passes += 1
        if self._passes == self._passes_per_step:
            self._passes = 0
            self._open_round().send_after_backward()
            # Queued behind every other optimizer's _end_pass, so all send before any waits.
            _queue_callback(self._finish_after_backward)

    def _finish_after_backward(self) -> None:
        if self._finish(GiveWay.IN_STALEMATE) is not None:
            return
        self._gave_way = _give_way.Snapshot(self._params)
        if not self._has_announced:
            _give_way.announce()
            self._has_announced = True

    def _finish_in_step(self) -> Round:
        finished = self._finish(GiveWay.NEVER if self._has_met else GiveWay.IN_DEADLOCK)
        if finished is None:
            labels = [label for label, _ in self.named_params()]
            raise _core.CollectiveError(
                f"{self.name()} cannot take its first step: every rank is waiting, and not all of "
                f"them for this optimizer. On rank {_core.placement().rank} it has {len(labels)} "
                f"parameters, from '{labels[0]}' to '{labels[-1]}'. Check that every rank builds "
                "the same model, passes the same named_parameters and makes the same calls"
            )
        return finished

    def _finish(self, give_way: GiveWay) -> Round | None:
        """Return the round once it has ended, or None if the wait gave way."""
        current = self._open_round()
        try:
            if not current.finish(give_way):
                return None
        except _core.CollectiveError:
            self._close_round()
            raise
        self._close_round()
        self._has_met = True
        if current.reduced:
            self._is_reduced = True
            self._rank_to_follow = current.rank_to_follow
        return current

    def _close_round(self) -> None:
        self._round = self._gave_way = self._complete_bucket = None
        self._missing = []
