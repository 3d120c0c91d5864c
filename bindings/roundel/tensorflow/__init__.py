"""Roundel for TensorFlow 2. The collectives work eagerly and in `tf.function`.

```python
import roundel.tensorflow as hvd

hvd.init()
hvd.broadcast_variables(model.variables, root_rank=0)

with tf.GradientTape() as tape:
    loss = loss_of(y, model(x))
gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
optimizer.apply(gradients, model.trainable_variables)
```
"""

from typing import Any as _Any

from roundel import _basics, _extras, _out_of_scope
from roundel._basics import *  # noqa: F403

_extras.require("tensorflow", "roundel.tensorflow")

from roundel._metrics import average_metric
from roundel._recovery.preemption import Preemption
from roundel._tensorflow.collectives import Collectives as _Collectives
from roundel._tensorflow.collectives import alltoall, broadcast_, broadcast_variables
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

_collectives = _Collectives(follows_horovod=False)
allreduce = _collectives.allreduce
grouped_allreduce = _collectives.grouped_allreduce
allgather = _collectives.allgather
grouped_allgather = _collectives.grouped_allgather
broadcast = _collectives.broadcast
reducescatter = _collectives.reducescatter
grouped_reducescatter = _collectives.grouped_reducescatter


def __getattr__(name: str) -> _Any:
    if name == "SyncBatchNormalization":  # late, since Keras may be on another back end
        from roundel.keras import SyncBatchNormalization

        return SyncBatchNormalization
    raise _out_of_scope.missing(__name__, name)
