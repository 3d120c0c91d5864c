"""Roundel for TensorFlow 2: `import roundel.tensorflow as hvd`."""

from typing import Any as _Any

from roundel import _basics, _extras, _out_of_scope
from roundel._basics import *  # noqa: F403

_extras.require("tensorflow", "roundel.tensorflow")

from roundel._metrics import average_metric
from roundel._recovery.preemption import Preemption
from roundel._tensorflow.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from roundel._tensorflow.compression import Compression
from roundel._tensorflow.job import (  # type: ignore[assignment]  # in place of those above
    allgather_object,
    broadcast_object,
    broadcast_object_fn,
    init,
    join,
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from roundel._tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape
from roundel.tensorflow._optimizer import DistributedOptimizer

__all__ = [
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "Preemption",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "average_metric",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "init",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += _basics.__all__


def __getattr__(name: str) -> _Any:
    if name == "SyncBatchNormalization":  # late, since Keras may be on another back end
        from roundel.keras import SyncBatchNormalization

        return SyncBatchNormalization
    raise _out_of_scope.missing(__name__, name)
