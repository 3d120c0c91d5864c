"""The autograd hooks on one parameter."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from roundel._compat.torch import never_compiled


class Listener(Protocol):
    def before_accumulation(self, param: torch.Tensor) -> None: ...

    def after_accumulation(self, param: torch.Tensor) -> None: ...

    def lose_parameter(self) -> None: ...


def _nobody() -> None:
    return None


class Watch:
    """Passes a parameter's hooks on to the one reducer that owns it at present.

    Two owners would reduce the same memory at once. A watch lives as long as its parameter and
    holds the owner weakly, so a model whose optimizer is gone is local again.
    """

    def __init__(self, param: torch.Tensor) -> None:
        self.owner: Callable[[], Listener | None] = _nobody
        self.on_gradient: Callable[[], None] | None = None  # if it is a prepared model's
        # The names of the optimizers that start with this parameter, by session and parameters.
        self.round_names: dict[tuple[int, ...], str] = {}
        self.is_sparse = False  # whether its last reduced gradient was
        self._param = weakref.ref(param)
        self._looks_ahead = False
        _register(param, lambda: param.register_post_accumulate_grad_hook(self._after))

    def hand_to(self, owner: Callable[[], Listener | None] = _nobody) -> None:
        previous = self.owner()
        if previous is not None and self.owner is not owner:
            previous.lose_parameter()
        self.owner = owner

    def look_ahead(self, param: torch.Tensor) -> None:
        """Report before accumulation too, which costs time that most owners can save."""
        if not self._looks_ahead:
            self._looks_ahead = True
            _register(param, lambda: param.register_hook(self._before))

    @never_compiled
    def _before(self, _gradient: torch.Tensor) -> None:
        owner, param = self.owner(), self._param()
        if owner is not None and param is not None:
            owner.before_accumulation(param)

    @never_compiled
    def _after(self, param: torch.Tensor) -> None:
        if self.on_gradient is not None:
            self.on_gradient()  # which may find it a new owner
        owner = self.owner()
        if owner is not None:
            owner.after_accumulation(param)


_watches = WeakIdKeyDictionary()  # hooks stay on the parameters across shutdown(), so this does too


def watch_of(param: torch.Tensor) -> Watch:
    watch: Watch | None = _watches.get(param)
    if watch is None:
        watch = _watches[param] = Watch(param)
    return watch


def owner_of(param: torch.Tensor) -> Listener | None:
    watch: Watch | None = _watches.get(param)
    return None if watch is None else watch.owner()


def is_prepared(param: torch.Tensor) -> bool:
    watch: Watch | None = _watches.get(param)
    return watch is not None and watch.on_gradient is not None


def is_reduced(param: torch.Tensor) -> bool:
    """Or will be, once it has an optimizer."""
    watch: Watch | None = _watches.get(param)
    return watch is not None and (watch.on_gradient is not None or watch.owner() is not None)


def _register(param: torch.Tensor, add_hook: Callable[[], object]) -> None:
    """A frozen parameter refuses hooks but keeps them, ready for the day it is unfrozen."""
    if not (param.is_floating_point() or param.is_complex()):
        return
    required = param.requires_grad
    param.requires_grad_(True)
    add_hook()
    param.requires_grad_(required)
