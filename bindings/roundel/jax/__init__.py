"""Roundel for JAX. The collectives take pytrees, and work under `jit`, `grad` and `vmap`.

```python
import roundel.jax as hvd

hvd.init()
params = hvd.broadcast(params, root_rank=0)
optimizer = hvd.average_gradients(optax.adam(1e-3))
```
"""

from roundel import _basics, _extras, _metrics
from roundel._basics import *  # noqa: F403

_extras.require("jax", "roundel.jax")

from roundel._recovery.preemption import Preemption
from roundel.jax._collectives import allgather, allreduce, broadcast
from roundel.jax._compression import Compression
from roundel.jax._job import in_order as _in_order
from roundel.jax._job import init as init  # in place of the one above
from roundel.jax._optax import average_gradients

__all__ = [
    "Compression",
    "Preemption",
    "allgather",
    "allreduce",
    "average_gradients",
    "average_metric",
    "broadcast",
]
__all__ += _basics.__all__

# These block in Python, so they first wait for the collectives that JAX has dispatched.
add_process_set = _in_order(_basics.add_process_set)
allgather_object = _in_order(_basics.allgather_object)
average_metric = _in_order(_metrics.average_metric)
barrier = _in_order(_basics.barrier)
broadcast_object = _in_order(_basics.broadcast_object)
join = _in_order(_basics.join)
remove_process_set = _in_order(_basics.remove_process_set)
shutdown = _in_order(_basics.shutdown)
