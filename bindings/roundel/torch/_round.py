"""One reduction of all of an optimizer's gradients."""

import contextlib
import sys
from array import array

import torch

from roundel import _core
from roundel._basics import Max, Sum
from roundel._process_sets import ProcessSet, id_of
from roundel.torch import _carry
from roundel.torch._buckets import Bucket, plan_buckets
from roundel.torch._state import NamedTensors, broadcast_named

# The status is reduced with Max. These come first, then a flag for each parameter with a gradient.
# The first two hold a member's seniority, and so give the lowest member that sets them.
_BACKWARD, _LEADS, _STEPPING, _UNREDUCED, _REPLACED, _CUT_SHORT, _HEADER = range(7)
_STATUS_LABELS = [f"{_HEADER} numbers and a flag for each trainable parameter"]


class Plan:
    """What stays the same from round to round."""

    def __init__(
        self, name: str, trainable: NamedTensors, op: int, process_set: ProcessSet
    ) -> None:
        self.name = name
        self.op = op
        self.process_set = process_set
        # Autograd runs the hooks of CPU and GPU parameters on two threads at once, so a mixture
        # gets one bucket, which leaves when both are done.
        is_mixed = len({param.is_cuda for _, param in trainable}) > 1
        self.buckets = plan_buckets(trainable, sys.maxsize if is_mixed else _core.bucket_size())
        self.params = [param for bucket in self.buckets for param in bucket.params]
        self.bucket_of = {
            param: index for index, bucket in enumerate(self.buckets) for param in bucket.params
        }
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

    is_cut_short = False
    # Set by finish().
    reduced = False  # whether gradients were exchanged
    all_stepping = False  # whether every member came from step()
    rank_to_follow: int | None = None  # whose gradients all must take before they step

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._set_id = id_of(plan.process_set)
        self._status: tuple[array[int], _core.Pending] | None = None
        self._sent: dict[int, _core.Pending] = {}
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}

    def has_sent(self, param: torch.Tensor) -> bool:
        return self._plan.bucket_of.get(param) in self._sent

    def send_bucket(self, index: int, wait_follows: bool) -> None:
        plan = self._plan
        bucket = plan.buckets[index]
        if plan.takes_out_totals or plan.has_complex:
            self._prepare(bucket)
        gradients: list[object] = [
            self._stand_in_for(param) if (gradient := param.grad) is None else gradient
            for param in bucket.params
        ]
        try:
            self._send(index, gradients, wait_follows)
            return
        except ValueError:
            gradients = _separated(bucket, gradients)
        self._send(index, gradients, wait_follows)

    def send_after_backward(self) -> None:
        for index in self._unsent():
            self.send_bucket(index, True)
        self._send_status([self._plan.seniority, 0, False, False, False, False])

    def send_from_step(self, unreduced: bool, replaced: bool, leads: bool) -> None:
        self._send_status([0, leads * self._plan.seniority, True, unreduced, replaced, False])

    def cut_short(self) -> None:
        """Give up a round whose backward pass raised. Does nothing once the status is sent."""
        if self._status is not None:
            return
        self.is_cut_short = True
        # What has been sent may still be written to, and the program is about to clear it.
        for index in self._sent:
            for param in self._plan.buckets[index].params:
                if param.grad is not None:
                    param.grad = param.grad.clone()
        self._send_status([0, 0, False, False, False, True])
        # At once, since the program may next call a collective that the others cannot yet reach.
        # A refusal here is the one that has just ended the pass, and finish() would repeat it.
        with contextlib.suppress(ValueError):
            self._send_fillers()

    def finish(self, give_way: _core.GiveWay) -> bool:
        """Wait for the round, or return False if the wait gave way. It can be called again."""
        assert self._status is not None
        status, pending = self._status
        if not pending.wait_or_give_way(give_way):
            return False
        if status[_CUT_SHORT]:
            self._discard(status)
            return True
        self.all_stepping = not status[_BACKWARD]
        ranks = self._plan.process_set.ranks
        if status[_BACKWARD] or status[_UNREDUCED] or status[_REPLACED]:
            self._reduce(status)
            if status[_BACKWARD] and status[_STEPPING]:
                self.rank_to_follow = ranks[-status[_BACKWARD]]
        elif status[_LEADS]:
            self.rank_to_follow = ranks[-status[_LEADS]]
        return True

    def _reduce(self, status: "array[int]") -> None:
        plan = self._plan
        if status[_REPLACED] and plan.op == Sum:
            raise _core.CollectiveError(
                "a .grad was replaced between backward() and step(), and with op=Sum there is no "
                "telling whether the new one is a total already; change gradients in place, or "
                "use op=Average"
            )
        if status[_STEPPING]:
            for index in self._unsent():
                self.send_bucket(index, True)
        self._wait_for_buckets()
        self.reduced = True
        if self._stand_ins:
            for param, is_used in zip(plan.params, status[_HEADER:], strict=True):
                if is_used and param in self._stand_ins:
                    param.grad = self._stand_ins[param]
        if plan.takes_out_totals:
            for param in plan.params:
                _carry.note_total(param)

    def _discard(self, status: "array[int]") -> None:
        """See off the buckets of a failed pass, which cannot be called back."""
        self._send_fillers()
        self._wait_for_buckets()
        if status[_BACKWARD]:
            raise _core.CollectiveError(
                "backward() raised on some ranks after part of their gradients had been sent, and "
                "finished on others, whose gradients are now wrong; clear the gradients and repeat "
                "or skip this step on every rank"
            )

    def _send_fillers(self) -> None:
        for index in self._unsent():
            params = self._plan.buckets[index].params
            self._send(index, [torch.zeros_like(param) for param in params], False)

    def _wait_for_buckets(self) -> None:
        # Every member is in the round by now, so these waits will end.
        for index in range(len(self._plan.buckets)):
            self._sent[index].wait()

    def _unsent(self) -> list[int]:
        return [index for index in range(len(self._plan.buckets)) if index not in self._sent]

    def _send(self, index: int, gradients: list[object], wait_follows: bool) -> None:
        plan = self._plan
        name, labels = plan.bucket_names[index], plan.buckets[index].labels
        self._sent[index] = _core.allreduce(
            gradients, None, plan.op, 1.0, 1.0, name, self._set_id, wait_follows, labels
        )

    def _send_status(self, header: list[int]) -> None:
        plan = self._plan
        status = array("i", header + [param.grad is not None for param in plan.params])
        pending = _core.allreduce(
            [status], None, Max, 1.0, 1.0, plan.status_name, self._set_id, True, _STATUS_LABELS
        )
        self._status = status, pending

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


def _separated(bucket: Bucket, gradients: list[object]) -> list[object]:
    """For a bucket that was refused: autograd can give two parameters views of one gradient."""
    copies = []
    for param, label, gradient in zip(bucket.params, bucket.labels, gradients, strict=True):
        if param.grad is None:
            copies.append(gradient)
        elif param.grad.is_sparse:
            raise ValueError(
                f"'{label}' has a sparse gradient, and only dense ones can be reduced; make its "
                "embedding with sparse=False"
            ) from None
        else:
            param.grad = param.grad.clone()
            copies.append(param.grad)
    return copies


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
