"""The autograd hooks on one parameter, and what the reducer does with its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from roundel import _core
from roundel._compat import torch as compat
from roundel.torch._training.norms import norms_of, total_of


@compat.never_compiled
def _call_uncompiled(target: object, method: str, *arguments: object) -> Any:
    return getattr(target, method)(*arguments)


_core.set_autograd(compat, _call_uncompiled)


class Watch(_core.Parameter):
    """Passes a parameter's hooks on to the one reducer that owns it at present.

    It lives as long as its parameter, and does not keep the owner alive, so a model whose optimizer
    is gone is local again. The owner calls its methods: runtime/reducer/parameter.hpp says when.
    """

    def __init__(self, param: torch.Tensor) -> None:
        super().__init__(param)
        # The names of the optimizers that start with this parameter, by session and parameters.
        self.sync_names: dict[tuple[int, ...], str] = {}
        self.stand_in: torch.Tensor | None = None  # sent in place of an absent or sparse gradient
        self._copy: torch.Tensor | None = None
        self._register(param.register_post_accumulate_grad_hook, self.after_accumulation)

    def announce_accumulations(self) -> None:
        if self.param is not None:
            self._register(self.param.register_hook, self.before_accumulation)

    def replace_with_copy(self) -> None:
        if (gradient := self.param.grad) is not None:
            self.param.grad = gradient.clone()
            if gradient.is_cuda and not gradient.is_sparse:  # another stream may have allocated it
                gradient.record_stream(torch.cuda.current_stream(gradient.get_device()))

    def adopt_stand_in(self) -> None:
        if self.param.grad is None:
            self.param.grad = self.stand_in

    def set_to_zero(self) -> None:
        with torch.no_grad():  # and not detach(), which for a sparse tensor makes one of its own
            if self.param.grad is not None:
                self.param.grad.zero_()

    def is_zero(self) -> bool:
        return total_of(norms_of([self.param])) == 0

    def keep_copy(self) -> None:
        self._copy = self.param.grad.detach().clone()

    def add_copy(self, factor: float) -> None:
        with torch.no_grad():
            self.param.grad.add_(self._copy, alpha=factor)

    def drop_copy(self) -> None:
        self._copy = None

    def _register(self, register: Callable[[Any], object], hook: object) -> None:
        """Register a hook, even on a frozen parameter, which may be unfrozen later.

        PyTorch refuses new hooks on a frozen parameter, but keeps those that it already has.
        """
        param, required = self.param, self.param.requires_grad
        if param.is_floating_point() or param.is_complex():
            param.requires_grad_(True)
            register(hook)
            param.requires_grad_(required)


_watches = WeakIdKeyDictionary()  # hooks stay on the parameters across shutdown(), so this does too


def watch_of(param: torch.Tensor) -> Watch:
    watch: Watch | None = _watches.get(param)
    if watch is None:
        watch = _watches[param] = Watch(param)
    return watch


def owner_of(param: torch.Tensor) -> _core.Reducer | None:
    watch: Watch | None = _watches.get(param)
    return None if watch is None else watch.owner()


def is_prepared(param: torch.Tensor) -> bool:
    """Whether the parameter belongs to a model that has been through prepare()."""
    watch: Watch | None = _watches.get(param)
    return watch is not None and watch.listener is not None


def is_reduced(param: torch.Tensor) -> bool:
    """Whether the parameter's gradient is reduced, or will be once it has an optimizer."""
    return is_prepared(param) or owner_of(param) is not None
