from horovod.common.elastic import ObjectState
from roundel.torch import elastic
from roundel.torch._recovery.handlers import (
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateHandler,
    get_handler_registry,
    set_handler_registry,
)

__all__ = [
    "ModelStateHandler",
    "ObjectState",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class TorchState(elastic.TorchState, ObjectState):
    """As in ObjectState, and when the number of ranks changes all take rank 0's objects too."""
