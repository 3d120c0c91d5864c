"""The elastic state of a PyTorch job."""

from typing import Any

import torch

from roundel._recovery.state import ObjectState
from roundel.torch._recovery.handlers import StateHandler, handler_for
from roundel.torch._recovery.own import OwnState, is_only_own


class TorchState(ObjectState):
    """What an elastic job resumes from. Each keyword argument becomes an attribute.

    Objects with `state_dict()` are restored in place, and so after a restart are DataLoaders,
    samplers and random generators. Anything else is pickled.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        handlers: dict[str, StateHandler] = {}
        own, values = OwnState(self), {}
        for name, value in {"model": model, "optimizer": optimizer, **kwargs}.items():
            if (handler := handler_for(value)) is not None:
                handlers[name] = handler
            elif not is_only_own(value):
                values[name] = value
                continue
            own.track(name, value)
            vars(self)[name] = value
        super().__init__(**values)
        self._own, self._handlers = own, handlers

    def __setattr__(self, name: str, value: Any) -> None:
        handler = vars(self).get("_handlers", {}).get(name)
        if handler is not None:
            handler.set_value(value)
        if handler is not None or (is_only_own(value) and name in vars(self)):
            self._own.track(name, value)
        super().__setattr__(name, value)

    def save(self) -> None:
        """Copy the objects' states, and keep the other attributes as they are now."""
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        """Go back to the last save."""
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        """Give every rank the objects as rank 0 has them now, and the rest as it has saved them."""
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def _describe_shared(self) -> dict[str, Any]:
        handlers = {
            name: {key: item for key, item in vars(handler).items() if item is not handler.value}
            for name, handler in self._handlers.items()
        }
        return {**super()._describe_shared(), "handlers": handlers}

    def _adopt_shared(self, shared: dict[str, Any]) -> None:
        saved = shared.get("handlers", {})
        if missing := self._handlers.keys() - saved.keys():
            raise ValueError(
                f"the last commit has no {min(missing)!r}, so it is of another program; name "
                "another --state-dir"
            )
        for name, handler in self._handlers.items():
            vars(handler).update(saved[name])
        super()._adopt_shared(shared)

    def _describe_own(self) -> dict[str, Any]:
        return self._own.describe()

    def _adopt_own(self, own: dict[str, Any], saved_size: int) -> None:
        self._own.adopt(own, saved_size)
