"""Tells the meter when a PyTorch loop fetches data, runs its model and ends a step.

Nothing is put on the program's own objects, which it may copy or save. A global forward hook would
slow every layer, so ours is installed only until the next call of a model. The hooks do nothing
inside torch.compile, and so never break a graph. They run with cold CPU caches, where a function
call costs a microsecond, so they make as few calls as they can.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from roundel import _core
from roundel._compat import torch as compat
from roundel._compat.torch import (
    LoaderIterator,
    current_task,
    global_forward_hooks,
    global_forward_pre_hooks,
    is_compiling,
)

# Cheaper, and enough for the hooks that export does not reach.
_is_in_dynamo = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)


def _dead_reference() -> None:
    return None


class Probe:
    """The hooks and patches that time a training loop, until `remove()`.

    They ignore all threads but the one that last ended a step, such as one that prefetches data.
    """

    def __init__(self) -> None:
        self._meter = _core.Meter()
        self._thread = get_ident()
        self._hook = self._before_forward
        self._model: Callable[[], object] = _dead_reference
        self._gpu: int | None = None
        self._awaits_model = True
        self._is_evaluating = False
        self._is_stepping = False
        self._counted: Callable[[], object] = _dead_reference  # the optimizer whose steps count
        self._candidate = 0  # another that has stepped since, by its id
        self._parameters = 0
        compat.keep_step_hooks()
        self._handles = [
            modules.register_module_forward_pre_hook(self._hook),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]
        # The forward hooks are always added under this one key, since a new key would make
        # torch.compile recompile.
        self._hook_id = self._handles[0].id
        self._patches: list[tuple[object, str, Any]] = [
            (LoaderIterator, "__next__", self._timed_fetch(LoaderIterator.__next__)),
            (torch.autograd, "backward", self._timed_backward(torch.autograd.backward)),
        ]
        for owner, name, wrapper in self._patches:
            setattr(owner, name, wrapper)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")

    def remove(self) -> None:
        self._thread = 0  # for a wrapper that another library has wrapped in turn
        self._end_evaluation()
        for handle in self._handles:
            handle.remove()
        for owner, name, wrapper in self._patches:
            if getattr(owner, name) is wrapper:
                setattr(owner, name, wrapper.__wrapped__)

    def _leave_model(self) -> None:
        self._meter.enter_other()
        if self._is_evaluating:
            self._end_evaluation()
        self._awaits_model = True
        global_forward_pre_hooks[self._hook_id] = self._hook

    def _stop_awaiting_model(self) -> None:
        self._awaits_model = False
        global_forward_pre_hooks.pop(self._hook_id, None)

    def _end_evaluation(self) -> None:
        self._is_evaluating = False
        global_forward_hooks.pop(self._hook_id, None)

    def _before_forward(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if is_compiling() or get_ident() != self._thread:
            return
        is_training = torch.is_grad_enabled()
        if self._is_evaluating:
            if not is_training:
                return
            self._end_evaluation()
        if module is not self._model() and not self._adopt(module):
            return
        if self._gpu is not None:
            self._meter.follow(self._gpu, compat.stream_address(self._gpu))
        if is_training:
            self._stop_awaiting_model()
            self._meter.begin_forward(_count_samples(args))
        else:
            self._is_evaluating = True
            global_forward_hooks[self._hook_id] = self._after_evaluation
            self._meter.enter_evaluation()

    def _after_evaluation(self, module: torch.nn.Module, _args: object, _output: object) -> None:
        if not is_compiling() and module is self._model() and get_ident() == self._thread:
            self._leave_model()

    def _adopt(self, module: torch.nn.Module) -> bool:
        """Take `module` as the model, unless it has no parameters and so is a data transform."""
        param = next(module.parameters(), None)
        if param is not None:
            self._model = weakref.ref(module)
            self._gpu = param.get_device() if param.is_cuda else None
        return param is not None

    def _timed_fetch(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(fetch)
        def timed(iterator: Any) -> Any:
            if _is_in_dynamo() or get_ident() != self._thread:
                return fetch(iterator)
            self._stop_awaiting_model()
            self._meter.enter_data()
            try:
                return fetch(iterator)
            finally:
                self._leave_model()

        return timed

    def _timed_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(backward)
        def timed(*args: Any, **kwargs: Any) -> None:
            if _is_in_dynamo() or get_ident() != self._thread or current_task() != -1:
                return backward(*args, **kwargs)
            if self._awaits_model:
                self._stop_awaiting_model()
                self._meter.enter_compute()
            try:
                return backward(*args, **kwargs)
            finally:
                if not self._is_stepping:  # backward() runs within step() if there is a closure
                    self._leave_model()

        return timed

    def _before_step(self, _optimizer: object, _args: object, _kwargs: object) -> None:
        if not _is_in_dynamo():
            self._is_stepping = True
            self._meter.enter_compute()

    def _after_step(self, optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        if _is_in_dynamo() or not self._is_stepping:  # one step() may call another
            return
        self._is_stepping = False
        self._thread = get_ident()
        if optimizer is self._counted() or self._becomes_counted(optimizer):
            self._candidate = 0
            self._meter.end_step(self._parameters)
            if self._awaits_model and not self._is_evaluating:
                return
        self._leave_model()

    def _becomes_counted(self, optimizer: torch.optim.Optimizer) -> bool:
        """Decide whether this optimizer's steps count from now on: the most frequent one's do."""
        if self._counted() is not None and self._candidate != id(optimizer):
            self._candidate = self._candidate or id(optimizer)
            return False
        self._counted = weakref.ref(optimizer)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        self._parameters = sum(p.numel() for p in params if not torch.nn.parameter.is_lazy(p))
        return True


def _count_samples(args: tuple[Any, ...]) -> int:
    batch = args[0] if args else None
    if not isinstance(batch, torch.Tensor):
        return len(batch) if isinstance(batch, list) else 0
    try:
        count = batch.shape[0]
    except Exception:  # a nested tensor has no shape, and a subclass may raise anything
        return 0
    return count if type(count) is int else 0  # a symbolic size must stay one
