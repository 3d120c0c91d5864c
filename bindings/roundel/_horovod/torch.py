"""The collectives of horovod.torch that have Horovod's gradients in place of ours."""

from roundel._collectives import Collectives
from roundel.torch._framework import FRAMEWORK
from roundel.torch._gradients import DifferentiableCalls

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
