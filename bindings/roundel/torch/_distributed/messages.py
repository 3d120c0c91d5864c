"""Send and receive in the back end of torch.distributed, and the barrier that is made of them."""

import itertools
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from roundel import _core
from roundel._compat.torch import never_compiled
from roundel._messages import ANY_RANK
from roundel._process_sets import id_of
from roundel.torch._distributed.arguments import movable
from roundel.torch._distributed.group import Group
from roundel.torch._distributed.work import Message, has_ended_within
from roundel.torch._framework import FRAMEWORK

_LEAST_TAG = -(2**31)  # of a program's, which is a C int


class Messages(Group):
    """Send and receive, under the names that PyTorch calls. Peers are group ranks."""

    def __init__(self, *group: Any) -> None:
        super().__init__(*group)
        self._barrier_tags = itertools.count(_LEAST_TAG - 1, -1)

    @never_compiled
    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Message:
        (tensor,) = tensors
        source, set_id = FRAMEWORK.readable(movable(tensor), True), id_of(self._process_set)
        operation = _core.send(source, self._global_rank_of(peer), tag, set_id, False)
        return Message(operation, tensor, self._ranks, self._unwaited.timeout)

    @never_compiled
    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Message:
        return self._recv(tensors, self._global_rank_of(peer), tag)

    @never_compiled
    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> Message:
        return self._recv(tensors, ANY_RANK, tag)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every rank reports to the first, which answers with those that have not come in time.

        All are waited for at once, so all are named whatever `wait_all_ranks` says.
        """
        timeout: timedelta = getattr(opts, "timeout", opts)
        tag, missing = (
            next(self._barrier_tags),
            torch.zeros(self.size(), dtype=torch.uint8, device="cpu"),
        )

        def start(call: Any, tensor: Tensor, peer: int) -> _core.Work:
            address = self._ranks[peer], tag, id_of(self._process_set)
            operation: _core.Work = call(tensor, *address, False, "monitored_barrier")
            return operation

        if self.rank() == 0:
            arrivals = {
                peer: start(_core.recv, missing[:0], peer) for peer in range(1, self.size())
            }
            deadline = time.monotonic() + timeout.total_seconds()
            for peer, arrival in arrivals.items():
                if has_ended_within([arrival], deadline - time.monotonic()):
                    arrival.wait()
                else:
                    missing[peer] = 1
            answers = {peer: start(_core.send, missing, peer) for peer in arrivals}
            for peer, answer in answers.items():
                if not missing[peer]:
                    answer.wait()
        else:
            start(_core.send, missing[:0], 0)
            # The first rank's time runs from its own arrival, which may be later.
            answer = start(_core.recv, missing, 0)
            if has_ended_within([answer], 2 * timeout.total_seconds() + 1):
                answer.wait()
            else:
                missing = torch.eye(1, self.size(), device="cpu")[0]
        if late := missing.nonzero().flatten().tolist():
            raise _core.CollectiveError(self._explain_absence(late, timeout))

    def _explain_absence(self, late: list[int], timeout: timedelta) -> str:
        """Programs and PyTorch's tests look for these phrases of Gloo's."""
        who = f"Rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
        verdict = (
            f"{who} failed to pass monitoredBarrier in {timeout // timedelta(milliseconds=1)} ms"
        )
        if self.rank() in (0, *late):
            return verdict
        return f"Rank {self.rank()} successfully reached monitoredBarrier. {verdict}"

    def _recv(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Message:
        (tensor,) = tensors
        target = FRAMEWORK.writable(movable(tensor), True)
        operation = _core.recv(target, peer, tag, id_of(self._process_set), False)
        return Message(operation, tensor, self._ranks, self._unwaited.timeout)

    def _global_rank_of(self, peer: int) -> int:
        if not 0 <= peer < len(self._ranks):
            raise ValueError(
                f"the peer is {peer}, but the group's ranks go from 0 to {self.size() - 1}"
            )
        return self._ranks[peer]
