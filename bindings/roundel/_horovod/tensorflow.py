"""The collectives of horovod.tensorflow that have Horovod's gradients in place of ours."""

from roundel._tensorflow.collectives import Collectives

__all__ = [
    "allgather",
    "allreduce",
    "broadcast",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "reducescatter",
]

_collectives = Collectives(follows_horovod=True)
allreduce = _collectives.allreduce
grouped_allreduce = _collectives.grouped_allreduce
allgather = _collectives.allgather
grouped_allgather = _collectives.grouped_allgather
broadcast = _collectives.broadcast
reducescatter = _collectives.reducescatter
grouped_reducescatter = _collectives.grouped_reducescatter
