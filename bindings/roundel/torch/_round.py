"""One reduction of all of an optimizer's gradients."""

from array import array

import torch

from roundel import _core
from roundel._basics import Max
from roundel._process_sets import ProcessSet, id_of
from roundel.torch import _carry
from roundel.torch._buckets import Bucket, plan_buckets
from roundel.torch._state import NamedTensors, broadcast_named

# The status is reduced with Max. These come first, then a flag for each parameter with a gradient.
_BACKWARD, _STEPPING, _UNREDUCED, _HEADER = range(4)
_STATUS_LABELS = [f"{_HEADER} numbers and a flag for each trainable parameter"]


class Plan:
    """What stays the same from round to round."""

    def __init__(
        self, name: str, trainable: NamedTensors, op: int, process_set: ProcessSet
    ) -> None:
        self.name = name
        self.op = op
        self.process_set = process_set
        self.buckets = plan_buckets(trainable, _core.bucket_size())
        self.params = [param for bucket in self.buckets for param in bucket.params]
        self.bucket_names = [f"{name}.bucket{index}" for index in range(len(self.buckets))]
        self.status_name = f"{name}.status"
        self.takes_out_totals = _carry.applies(op, process_set)
        self.has_complex = any(param.is_complex() for param in self.params)
        # Higher for a lower member, so that Max finds the lowest.
        self.seniority = len(process_set.ranks) - (process_set.rank() or 0)


class Round:
    """Every member sends one status, from the end of its backward pass or from step().

    The buckets follow if any member ran backward or has gradients that are not reduced yet. A
    member starts a round only when its last has ended, so rounds pair up by number while their
    names, and with them their cache entries, stay the same.
    """

    # Set by finish().
    reduced = False  # whether gradients were exchanged
    all_stepping = False  # whether every member came from step()
    rank_to_follow: int | None = None  # if only some did: the lowest rank that ran backward

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._set_id = id_of(plan.process_set)
        self._status: tuple[array[int], _core.Pending] | None = None
        self._sent: dict[int, _core.Pending] = {}
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}

    def has_sent(self, index: int) -> bool:
        return index in self._sent

    def send_bucket(self, index: int, wait_follows: bool) -> None:
        plan = self._plan
        bucket = plan.buckets[index]
        if plan.takes_out_totals or plan.has_complex:
            self._prepare(bucket)
        gradients: list[object] = [
            self._stand_in_for(param) if (gradient := param.grad) is None else gradient
            for param in bucket.params
        ]
        name = plan.bucket_names[index]
        try:
            self._sent[index] = _core.allreduce(
                gradients, None, plan.op, 1.0, 1.0, name, self._set_id, wait_follows, bucket.labels
            )
        except ValueError:
            _refuse_sparse_gradients(bucket)
            raise

    def send_after_backward(self) -> None:
        """Does nothing if the status has been sent."""
        if self._status is None:
            self._send_remaining_buckets()
            self._send_status([self._plan.seniority, False, False])

    def send_from_step(self, has_unreduced: bool) -> None:
        self._send_status([0, True, has_unreduced])

    def finish(self, give_way: _core.GiveWay) -> bool:
        """Wait for the round, or return False if the wait gave way. It can be called again."""
        assert self._status is not None
        status, pending = self._status
        if not pending.wait_or_give_way(give_way):
            return False
        self.all_stepping = not status[_BACKWARD]
        if self.all_stepping and not status[_UNREDUCED]:
            return True
        plan = self._plan
        if status[_STEPPING]:
            self._send_remaining_buckets()
            if not self.all_stepping:
                self.rank_to_follow = plan.process_set.ranks[-status[_BACKWARD]]
        # Every member is in the round by now, so these waits will end.
        for index in range(len(plan.buckets)):
            self._sent[index].wait()
        self.reduced = True
        if self._stand_ins:
            for param, is_used in zip(plan.params, status[_HEADER:], strict=True):
                if is_used and param in self._stand_ins:
                    param.grad = self._stand_ins[param]
        if plan.takes_out_totals:
            for param in plan.params:
                _carry.note_total(param)
        return True

    def _send_status(self, header: list[int]) -> None:
        plan = self._plan
        status = array("i", header + [param.grad is not None for param in plan.params])
        pending = _core.allreduce(
            [status], None, Max, 1.0, 1.0, plan.status_name, self._set_id, True, _STATUS_LABELS
        )
        self._status = status, pending

    def _send_remaining_buckets(self) -> None:
        for index in range(len(self._plan.buckets)):
            if index not in self._sent:
                self.send_bucket(index, True)

    def _prepare(self, bucket: Bucket) -> None:
        for param in bucket.params:
            if self._plan.takes_out_totals:
                _carry.before_sending(param)
            if param.grad is not None and param.grad.is_conj():
                param.grad = param.grad.resolve_conj()

    def _stand_in_for(self, param: torch.Tensor) -> torch.Tensor:
        """Zeros, which become the gradient only if another member has one."""
        zeros = self._stand_ins[param] = torch.zeros_like(param)
        return zeros


def _refuse_sparse_gradients(bucket: Bucket) -> None:
    for param, label in zip(bucket.params, bucket.labels, strict=True):
        if param.grad is not None and param.grad.is_sparse:
            raise ValueError(
                f"'{label}' has a sparse gradient, and only dense ones can be reduced; make its "
                "embedding with sparse=False"
            ) from None


def take_gradients_of(rank: int, plan: Plan) -> None:
    """Make every member's gradients those of `rank`, which may have clipped or dropped some."""
    set_id = id_of(plan.process_set)
    present = bytearray(param.grad is not None for param in plan.params)
    _core.broadcast([present], None, rank, f"{plan.name}.present", set_id, True).wait()
    gradients = []
    for param, is_present in zip(plan.params, present, strict=True):
        if not is_present:
            param.grad = None
            continue
        if param.grad is None:
            param.grad = torch.empty_like(param)
        gradients.append(("", param.grad))
    broadcast_named(gradients, rank, f"{plan.name}.gradients", set_id)
