"""Tells the meter when a PyTorch loop fetches data, runs its model and ends a step.

Nothing is put on the program's own objects, which it may copy or save. A hook on all modules would
slow every layer, so it is in place only while the next call of a model is awaited. The hooks do
nothing inside torch.compile, and so never break a graph. They run on caches that the model has just
emptied, where each call costs a microsecond, and so make none that they can spare.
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
from torch.utils.data.dataloader import _BaseDataLoaderIter

from roundel import _core

_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
# Cheaper, and enough for the hooks that export does not reach.
_is_in_dynamo = getattr(torch.compiler, "is_dynamo_compiling", _is_compiling)
_current_task = torch._C._current_graph_task_id
_pre_hooks: dict[int, Any] = modules._global_forward_pre_hooks
_post_hooks: dict[int, Any] = modules._global_forward_hooks


def _nobody() -> None:
    return None


class Probe:
    """It heeds only the thread that last ended a step, and not one that loads data ahead."""

    def __init__(self) -> None:
        self._meter = _core.Meter()
        self._thread = get_ident()
        self._hook = self._before_forward
        self._model: Callable[[], object] = _nobody
        self._gpu: int | None = None
        self._awaits_model = True
        self._is_evaluating = False
        self._is_stepping = False
        self._leader: Callable[[], object] = _nobody  # the optimizer whose steps count
        self._challenger = 0  # another that has stepped since, by its id
        self._parameters = 0
        self._handles = [
            modules.register_module_forward_pre_hook(self._hook),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]
        # Both come and go under this one key, since torch.compile would start anew for each other.
        self._hook_id = self._handles[0].id
        self._patches: list[tuple[object, str, Any]] = [
            (_BaseDataLoaderIter, "__next__", self._timed_fetch(_BaseDataLoaderIter.__next__)),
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
        _pre_hooks[self._hook_id] = self._hook

    def _stop_awaiting_model(self) -> None:
        self._awaits_model = False
        _pre_hooks.pop(self._hook_id, None)

    def _end_evaluation(self) -> None:
        self._is_evaluating = False
        _post_hooks.pop(self._hook_id, None)

    def _before_forward(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if _is_compiling() or get_ident() != self._thread:
            return
        is_training = torch.is_grad_enabled()
        if self._is_evaluating:
            if not is_training:
                return
            self._end_evaluation()
        if module is not self._model() and not self._adopt(module):
            return
        if self._gpu is not None:
            self._meter.follow(self._gpu, torch._C._cuda_getCurrentRawStream(self._gpu))
        if is_training:
            self._stop_awaiting_model()
            self._meter.begin_forward(_count_samples(args))
        else:
            self._is_evaluating = True
            _post_hooks[self._hook_id] = self._after_evaluation
            self._meter.enter_evaluation()

    def _after_evaluation(self, module: torch.nn.Module, _args: object, _output: object) -> None:
        if not _is_compiling() and module is self._model() and get_ident() == self._thread:
            self._leave_model()

    def _adopt(self, module: torch.nn.Module) -> bool:
        """One with no parameters is a transform of the data, and no model."""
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
            if _is_in_dynamo() or get_ident() != self._thread or _current_task() != -1:
                return backward(*args, **kwargs)
            if self._awaits_model:
                self._stop_awaiting_model()
                self._meter.enter_compute()
            try:
                return backward(*args, **kwargs)
            finally:
                if not self._is_stepping:  # as it is in a closure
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
        if optimizer is self._leader() or self._takes_the_lead(optimizer):
            self._challenger = 0
            self._meter.end_step(self._parameters)
            if self._awaits_model and not self._is_evaluating:
                return
        self._leave_model()

    def _takes_the_lead(self, optimizer: torch.optim.Optimizer) -> bool:
        """Of several in one loop, the one that steps most often counts."""
        if self._leader() is not None and self._challenger != id(optimizer):
            self._challenger = self._challenger or id(optimizer)
            return False
        self._leader = weakref.ref(optimizer)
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
