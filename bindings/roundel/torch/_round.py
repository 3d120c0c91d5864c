"""One reduction of all of an optimizer's gradients."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from roundel import _core
from roundel._basics import Max
from roundel._process_sets import ProcessSet, id_of
from roundel.torch import _carry
from roundel.torch._buckets import Bucket
from roundel.torch._state import broadcast_named

# The status is reduced with Max. These come first, then a flag for each parameter with a gradient.
_BACKWARD, _STEPPING, _UNREDUCED, _HEADER = range(4)
_STATUS_LABELS = [f"{_HEADER} numbers and a flag for each trainable parameter"]


@dataclass(frozen=True)
class Plan:
    """What stays the same from round to round."""

    name: str
    buckets: Sequence[Bucket]
    params: list[torch.Tensor]  # the buckets', in their order
    op: int
    process_set: ProcessSet
    member: int
    takes_out_totals: bool  # see _carry


class Round:
    """Every member sends one status, from the end of its backward pass or from step().

    The buckets follow if any member ran backward or has gradients that are not reduced yet. A
    member starts a round only when its last has ended, so rounds pair up by number while their
    names, and with them their cache entries, stay the same.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._set_id = id_of(plan.process_set)
        self._status = array("i")
        self._status_sent: _core.Pending | None = None
        self._buckets_sent: dict[int, _core.Pending] = {}
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}

    @property
    def has_status(self) -> bool:
        return self._status_sent is not None

    def has_sent(self, index: int) -> bool:
        return index in self._buckets_sent

    def send_bucket(self, index: int, wait_follows: bool) -> None:
        plan = self._plan
        bucket = plan.buckets[index]
        if plan.takes_out_totals:
            for param in bucket.params:
                _carry.before_sending(param)
        gradients = list(map(self._gradient_to_send, bucket.params, bucket.labels))
        name = f"{plan.name}.bucket{index}"
        self._buckets_sent[index] = _core.allreduce(
            gradients, None, plan.op, 1.0, 1.0, name, self._set_id, wait_follows, bucket.labels
        )

    def send_after_backward(self) -> None:
        self._send_remaining_buckets()
        # The lowest member sends the highest number.
        self._send_status([len(self._plan.process_set.ranks) - self._plan.member, 0, 0])

    def send_from_step(self, has_unreduced: bool) -> None:
        self._send_status([0, 1, has_unreduced])

    def finish(self, give_way: _core.GiveWay) -> bool:
        """Wait for the round, or return False if the wait gave way. It can be called again."""
        assert self._status_sent is not None
        if not self._status_sent.wait_or_give_way(give_way):
            return False
        if not self.reduced:
            return True
        # Every member is in the round by now, so these waits will end.
        self._send_remaining_buckets()
        for index in range(len(self._plan.buckets)):
            self._buckets_sent[index].wait()
        if self._stand_ins:
            for param, used in zip(self._plan.params, self._status[_HEADER:], strict=True):
                if used and param in self._stand_ins:
                    param.grad = self._stand_ins[param]
        if self._plan.takes_out_totals:
            for param in self._plan.params:
                _carry.note_total(param)
        return True

    @property
    def reduced(self) -> bool:
        """Of a finished round: whether gradients were exchanged."""
        return bool(self._status[_BACKWARD] or self._status[_UNREDUCED])

    @property
    def all_stepping(self) -> bool:
        """Of a finished round: whether every member came from step()."""
        return not self._status[_BACKWARD]

    @property
    def rank_to_follow(self) -> int | None:
        """Of a finished round that some joined only from step(): the lowest that ran backward."""
        if self._status[_BACKWARD] and self._status[_STEPPING]:
            return self._plan.process_set.ranks[-self._status[_BACKWARD]]
        return None

    def _send_status(self, header: list[int]) -> None:
        self._status.fromlist(header + [param.grad is not None for param in self._plan.params])
        name = f"{self._plan.name}.status"
        self._status_sent = _core.allreduce(
            [self._status], None, Max, 1.0, 1.0, name, self._set_id, True, _STATUS_LABELS
        )

    def _send_remaining_buckets(self) -> None:
        for index in range(len(self._plan.buckets)):
            if index not in self._buckets_sent:
                self.send_bucket(index, True)

    def _gradient_to_send(self, param: torch.Tensor, label: str) -> object:
        gradient = param.grad
        if gradient is None:
            gradient = self._stand_ins[param] = torch.zeros_like(param)
        elif gradient.is_sparse:
            raise ValueError(
                f"'{label}' has a sparse gradient, and only dense ones can be reduced; make its "
                "embedding with sparse=False"
            )
        elif gradient.is_conj() or gradient.is_neg():
            gradient = param.grad = gradient.resolve_conj().resolve_neg()
        return gradient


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
