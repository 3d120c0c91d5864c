"""How TorchState saves, restores and shares each kind of object."""

from collections.abc import Iterable
from typing import Any

import torch

from roundel._process_sets import global_process_set
from roundel.torch._data.samplers import is_stateful
from roundel.torch._recovery.copies import Copy
from roundel.torch._recovery.dtensors import is_dtensor
from roundel.torch._recovery.outlines import has
from roundel.torch._recovery.sampler import ElasticSampler
from roundel.torch._state import broadcast_parameters
from roundel.torch._structures import broadcast_structure
from roundel.torch._training.optimizer_state import broadcast_optimizer_state


class StateHandler:
    """Saves, restores and synchronises one value of a TorchState.

    A restart brings back all of a handler's attributes but `value`, and calls `restore()`.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Keep a copy of the value's state."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Give every rank's value the state that rank 0's has now."""
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        """Look after another value from now on, and save it."""
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """The handler for any object with `state_dict()` and `load_state_dict()`."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved: Copy | None = Copy(value)

    def save(self) -> None:
        self._saved = None  # so that there are never two copies
        self._saved = Copy(self.value)

    def restore(self) -> None:
        if self._saved is None:
            raise RuntimeError(
                "the state cannot be restored, because the last save() or commit() failed and left "
                "no copy. Restart the job to resume from its last commit"
            )
        self._saved.put_back(self.value)

    def sync(self) -> None:
        state = self.value.state_dict()
        if not has(state, is_dtensor):  # the ranks' shards already form one state
            state = broadcast_structure(state, 0, "TorchState", global_process_set)
            self.value.load_state_dict(state)


class ModelStateHandler(StateDictHandler):
    """The handler for a `torch.nn.Module`."""

    def sync(self) -> None:
        entries = self.value.state_dict().items()
        broadcast_parameters(
            [(key, one) for key, one in entries if torch.is_tensor(one) and not is_dtensor(one)], 0
        )


class OptimizerStateHandler(StateDictHandler):
    """The handler for a `torch.optim.Optimizer`."""

    def sync(self) -> None:
        if not has(self.value.param_groups, is_dtensor):
            broadcast_optimizer_state(self.value, 0)


class SamplerStateHandler(StateDictHandler):
    """The handler for an `ElasticSampler`."""


Registry = list[tuple[type, type[StateHandler]]]

# The program may set it before init(), so it belongs to the process.
_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> Registry:
    """Return the (type, handler class) pairs. A value gets the first handler that matches."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """Replace the (type, handler class) pairs, for each TorchState that is created from now on."""
    global _registry
    _registry = list(registry)


def handler_for(value: object) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    # A copy of a scheduler would drive a copy of its optimizer.
    is_shared = is_stateful(value) and not isinstance(value, torch.utils.data.DataLoader)
    return StateDictHandler(value) if is_shared else None
