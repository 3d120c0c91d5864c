"""The collectives of horovod.torch that follow Horovod's conventions in place of ours."""

from collections.abc import Callable

import torch

from roundel._collectives import Collectives
from roundel._process_sets import ProcessSet, global_process_set
from roundel.torch._framework import FRAMEWORK
from roundel.torch._gradients import DifferentiableCalls
from roundel.torch._sparse import SparseAllreduce

__all__ = [
    "allgather",
    "allreduce",
    "allreduce_",
    "allreduce_async_",
    "broadcast",
    "broadcast_",
    "broadcast_async_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "reducescatter",
    "sparse_allreduce_async",
]

_collectives = Collectives(DifferentiableCalls(FRAMEWORK, follows_horovod=True))
allgather = _collectives.allgather
allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async_ = _collectives.allreduce_async_
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async_ = _collectives.broadcast_async_
grouped_allgather = _collectives.grouped_allgather
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
grouped_reducescatter = _collectives.grouped_reducescatter
reducescatter = _collectives.reducescatter


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """As in roundel.torch, except that any op but Average gives the sum, as it does in Horovod."""
    return SparseAllreduce(tensor, op, (name, process_set))
