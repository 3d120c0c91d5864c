"""Roundel for PyTorch.

Most programs need one call, `prepare()`. `DistributedOptimizer`, `broadcast_parameters()` and the
collectives are there for programs that set up each part themselves, as with Horovod.

```python
import roundel.torch as hvd

model, optimizer, loader = hvd.prepare(model, optimizer, loader)
```

Importing this module also registers the `"roundel"` back end of `torch.distributed`.
"""

from roundel import _basics
from roundel._basics import *  # noqa: F403
from roundel._collectives import Collectives as _Collectives
from roundel.torch._framework import FRAMEWORK as _FRAMEWORK  # first: it checks for PyTorch

# isort: split
from roundel._metrics import average_metric
from roundel._recovery.preemption import Preemption
from roundel.torch import _distributed, _graphs, _instances, elastic
from roundel.torch._batch_norm_buffers import average_batch_norm
from roundel.torch._compression import Compression
from roundel.torch._data.gathering import gather_predictions
from roundel.torch._data.randomness import same_randomness
from roundel.torch._gpu import device
from roundel.torch._gpu import init as init  # replaces the init() of _basics
from roundel.torch._gradients import DifferentiableCalls as _DifferentiableCalls
from roundel.torch._gradients import NotedMessages as _Messages
from roundel.torch._loss import average_loss
from roundel.torch._main_process import main_process_first, save
from roundel.torch._main_process import (
    print as print,  # not in __all__, where it would hide Python's
)
from roundel.torch._optimizer import DistributedOptimizer
from roundel.torch._prepare import prepare
from roundel.torch._recovery.checkpoint import Checkpoint
from roundel.torch._replicas import check_replicas
from roundel.torch._sparse import sparse_allreduce_async
from roundel.torch._state import broadcast_parameters
from roundel.torch._sync_batch_norm import SyncBatchNorm
from roundel.torch._training.join import join as join  # replaces the join() of _basics
from roundel.torch._training.optimizer_state import broadcast_optimizer_state

__all__ = [
    "Checkpoint",
    "Compression",
    "DistributedOptimizer",
    "Preemption",
    "SyncBatchNorm",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "average_batch_norm",
    "average_loss",
    "average_metric",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "check_replicas",
    "device",
    "elastic",
    "gather_predictions",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "main_process_first",
    "prepare",
    "recv",
    "recv_async",
    "reducescatter",
    "reducescatter_async",
    "same_randomness",
    "save",
    "send",
    "send_async",
    "sparse_allreduce_async",
]
__all__ += _basics.__all__

_distributed.register()
_graphs.follow()
_instances.install()

_collectives = _Collectives(_DifferentiableCalls(_FRAMEWORK))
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
