"""The hooks around step(), for an optimizer whose gradients are reduced."""

from collections.abc import Callable
from typing import Any

import torch

from roundel import _core
from roundel._callers import warn
from roundel._compat.torch import never_compiled
from roundel._objects import allgather_object
from roundel._process_sets import id_of
from roundel.torch._gpu import device
from roundel.torch._training.controls import Controls
from roundel.torch._training.hooking import Call, with_closure
from roundel.torch._training.options import Options
from roundel.torch._training.reducer import Reducer
from roundel.torch._training.replica import Replica


class ReducingStep:
    """Finishes the reduction before each step, and runs the periodic checks after it."""

    def __init__(self, replica: Replica, reducer: Reducer, controls: Controls) -> None:
        self._replica = replica
        self._reducer = reducer
        self._controls = controls
        self._has_warned = False

    @never_compiled
    def before(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        controls = self._controls
        call = with_closure(self._reducing, args, kwargs) if kwargs or args[1:] else None
        if call is None:
            self._reducer.finish_for_step(controls.skips_synchronize)
        self._replica.before_step()
        if controls.has_synchronized and not (controls.skips_synchronize or self._has_warned):
            self._has_warned = True
            warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(). Horovod would reduce the gradients a second time, and "
                "Roundel does not; step in that context to get the same result from both.",
                UserWarning,
            )
        return call

    @never_compiled
    def after(self, *_call: object) -> None:
        self._controls.has_synchronized = False
        self._reducer.end_step()
        self._replica.after_step()

    def _reducing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        if isinstance(closure, _ReducingClosure):  # a subclass's step() is calling its base's
            return closure
        self._reducer.refresh()
        return _ReducingClosure(closure, self._reducer)


class _ReducingClosure:
    """Wraps step()'s closure to reduce its gradients and loss, so that line searches agree."""

    def __init__(self, closure: Callable[[], Any], reducer: Reducer) -> None:
        self._closure = closure
        self._reducer = reducer

    @never_compiled
    def __call__(self) -> Any:
        parameters = self._reducer.parameters
        self._reducer.end_step()
        loss = self._closure()
        self._reducer.finish_for_step(False)
        return _reduce_loss(loss, f"{parameters.name()}.loss", parameters.options)


def _reduce_loss(loss: Any, name: str, options: Options) -> Any:
    """A rank that has skipped its batch and has no loss counts as zero, and gets the result too."""
    is_tensor, total = isinstance(loss, torch.Tensor), None
    if isinstance(loss, torch.Tensor | float):
        total = torch.as_tensor(loss, dtype=None if is_tensor else torch.float64).detach().clone()
    own = None if total is None else (is_tensor, total.shape, total.dtype, total.is_cuda)
    form = next(filter(None, allgather_object(own, name, options.process_set)), None)
    if form is None:
        return loss
    is_tensor, shape, dtype, is_cuda = form
    if total is None:
        total = torch.zeros(shape, dtype=dtype, device=device() if is_cuda else "cpu")
    set_id = id_of(options.process_set)
    _core.allreduce([total], options.op, name, set_id).wait()
    return total if is_tensor else total.item()
