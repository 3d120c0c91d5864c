"""Roundel's collectives on NumPy arrays, with the same calls as `roundel.torch`.

```python
import numpy as np
import roundel.numpy as hvd

hvd.init()
mean = hvd.allreduce(np.full(3, float(hvd.rank())))
```
"""

from roundel import _basics
from roundel._basics import *  # noqa: F403
from roundel._calls import Calls as _Calls
from roundel._collectives import Collectives as _Collectives
from roundel._messages import Messages as _Messages
from roundel._metrics import average_metric
from roundel._recovery.preemption import Preemption
from roundel.numpy import elastic
from roundel.numpy._framework import FRAMEWORK as _FRAMEWORK

__all__ = [
    "Preemption",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "average_metric",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "recv",
    "recv_async",
    "reducescatter",
    "reducescatter_async",
    "send",
    "send_async",
]
__all__ += _basics.__all__

_collectives = _Collectives(_Calls(_FRAMEWORK))
allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async

_messages = _Messages(_FRAMEWORK)
send = _messages.send
send_async = _messages.send_async
recv = _messages.recv
recv_async = _messages.recv_async
