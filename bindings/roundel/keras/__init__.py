"""Roundel for Keras 3, on TensorFlow, JAX or PyTorch.

```python
import roundel.keras as hvd

hvd.init()
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), loss)
model.fit(x[hvd.rank() :: hvd.size()], y[hvd.rank() :: hvd.size()])
```
"""

from typing import Any as _Any

from roundel import _basics, _extras, _out_of_scope
from roundel._basics import *  # noqa: F403

_extras.require("keras", "roundel.keras")

from roundel._recovery.preemption import Preemption
from roundel.keras import _patches, callbacks
from roundel.keras._backends import BACKEND as _BACKEND
from roundel.keras._optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from roundel.keras._sync_batch_norm import SyncBatchNormalization
from roundel.keras._values import allgather, allreduce, broadcast, reducescatter

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "Preemption",
    "SyncBatchNormalization",
    "allgather",
    "allreduce",
    "average_metric",
    "broadcast",
    "callbacks",
    "load_model",
    "reducescatter",
]
__all__ += _basics.__all__

# These come from the back end, which chooses the GPU and orders them after its own work.
Compression = _BACKEND.binding.Compression
"""The choices for `compression=`: `Compression.none`, `Compression.fp16` and `Compression.bf16`."""
average_metric = _BACKEND.binding.average_metric
init = _BACKEND.binding.init
add_process_set = _BACKEND.in_order(_basics.add_process_set)
allgather_object = _BACKEND.in_order(_basics.allgather_object)
barrier = _BACKEND.in_order(_basics.barrier)
broadcast_object = _BACKEND.in_order(_basics.broadcast_object)
join = _BACKEND.in_order(_basics.join)
remove_process_set = _BACKEND.in_order(_basics.remove_process_set)
shutdown = _BACKEND.in_order(_basics.shutdown)

_patches.install()


def __getattr__(name: str) -> _Any:
    raise _out_of_scope.missing(__name__, name)
