"""The TorchState of `horovod.torch.elastic`."""

from roundel._horovod.elastic import ObjectState
from roundel.torch import elastic

__all__ = ["ObjectState", "TorchState"]


class TorchState(elastic.TorchState, ObjectState):
    """As in ObjectState, and when the number of ranks changes all take rank 0's objects too."""
