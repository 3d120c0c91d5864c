"""Makes sure that no prepared model is trained with gradients that have not been reduced.

An optimizer that is created for a prepared model is wrapped at the next backward pass. Any other
way of training the model, or a copy of it, is checked by its outcome: see drift.py.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from roundel import _core, _session
from roundel._compat.torch import current_task, is_compiling, keep_step_hooks, never_compiled
from roundel._core import CollectiveError
from roundel.torch._optimizer import is_wrapped, wrapped_optimizers
from roundel.torch._prepared.drift import CopyCheck, UpdateCheck
from roundel.torch._prepared.optimizers import wrap
from roundel.torch._state import broadcast_named
from roundel.torch._training.hooking import Call, join_step
from roundel.torch._training.options import params_of
from roundel.torch._training.watch import is_prepared, watch_of

_INHERITED = "compression", "gradient_predivide_factor", "op", "sparse_as_dense"


class Strays:
    """Tracks the optimizers that were not passed to prepare().

    There is one instance for each session, from the first time that prepare() gets a model.
    """

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}
        self._models: list[weakref.ref[nn.Module]] = []
        # New optimizers, to be wrapped at the next backward pass. Each has a note of the wrapped
        # ones that existed before it: only a later one can be a wrapper around it.
        self._fresh: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Optimizer]]
        self._fresh = weakref.WeakKeyDictionary()
        # Optimizers whose gradients another one reduces, such as the one inside a Lookahead.
        self._covered: weakref.WeakKeyDictionary[Optimizer, weakref.ref[Optimizer]]
        self._covered = weakref.WeakKeyDictionary()
        self._others: weakref.WeakKeyDictionary[Optimizer, CopyCheck] = weakref.WeakKeyDictionary()
        self._install()

    def add(self, model: nn.Module) -> None:
        self._models = [one for one in self._models if one() not in (None, model)]
        self._models.append(weakref.ref(model))
        self._watch(model, [*model.parameters()])

    def fresh_optimizers(self) -> list[Optimizer]:
        return [*self._fresh]

    def inherit(self, options: dict[str, Any]) -> None:
        self.options = {name: options[name] for name in _INHERITED if name in options}

    def _install(self) -> None:
        # PyTorch has a global hook for steps, but none for new optimizers. Wrapping one at its
        # first step would be too late, since the program may have clipped the gradients by then.
        original = Optimizer.add_param_group

        @functools.wraps(original)
        def add_param_group(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
            original(optimizer, param_group)
            if not is_compiling():
                self._note_group(optimizer)

        Optimizer.add_param_group = add_param_group  # type: ignore[method-assign, assignment]
        keep_step_hooks()
        undo = _session.current.on_shutdown
        undo.callback(setattr, Optimizer, "add_param_group", original)
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        undo.callback(self._fresh.clear)

    def _watch(self, model: nn.Module, params: Sequence[torch.Tensor]) -> None:
        listener = _core.PassListener(UpdateCheck(model, self._wrap_fresh).note_pass)
        for param in params:
            watch_of(param).listener = listener

    def _note_group(self, optimizer: Optimizer) -> None:
        """Called when any optimizer gets a parameter group.

        New parameters beside a prepared model's, such as a new head, were initialised with each
        rank's own random numbers. They are broadcast from rank 0, which makes this call collective.
        """
        params = params_of(optimizer)
        if unknown := [param for param in params if not is_prepared(param)]:
            owners = self._models_trained_by(optimizer)
            if owners:
                named = [(f"new parameter {at}", param) for at, param in enumerate(unknown)]
                broadcast_named(named, 0, "the parameters that join a prepared model's", 0)
                self._watch(owners[0], unknown)
        if not is_wrapped(optimizer) and any(map(is_prepared, params)):
            self._fresh.setdefault(optimizer, weakref.WeakSet(wrapped_optimizers()))

    def _wrap_fresh(self) -> None:
        for optimizer, cover in [*self._covered.items()]:
            if cover() is None:
                del self._covered[optimizer]
                self._fresh[optimizer] = weakref.WeakSet()
        for optimizer, older in [*self._fresh.items()]:
            del self._fresh[optimizer]
            newer = [one for one in wrapped_optimizers() if one not in older]
            if not is_wrapped(optimizer) and not self._is_covered(optimizer, newer):
                wrap(optimizer, self._models_trained_by(optimizer), **self.options)

    def _is_covered(self, optimizer: Optimizer, others: Sequence[Optimizer]) -> bool:
        lacking = {param for param in params_of(optimizer) if param.requires_grad}
        for other in others:
            before, lacking = len(lacking), lacking.difference(params_of(other))
            if before and not lacking:
                self._covered[optimizer] = weakref.ref(other)
                return True
        return False

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Call | None:
        if is_wrapped(optimizer):
            return None
        if optimizer not in self._others and current_task() == -1:
            self._wrap_fresh()  # which its closure's backward pass would do too late
            if is_wrapped(optimizer):
                return join_step(optimizer, (args, kwargs))
            if optimizer in self._covered:
                return None
        self._check(optimizer)
        return None

    def _check(self, optimizer: Optimizer) -> None:
        if optimizer in self._others:
            self._others[optimizer].before_step(optimizer)
        elif not any(map(is_prepared, params_of(optimizer))):
            self._others[optimizer] = CopyCheck()
            self._others[optimizer].before_step(optimizer)
        elif current_task() != -1 or not self._is_covered(optimizer, wrapped_optimizers()):
            raise CollectiveError(
                f"this {type(optimizer).__name__} is about to update a prepared model with "
                "gradients that have not been reduced, so the ranks would drift apart. Pass it to "
                "prepare(), and call step() after backward()"
            )

    def _models_trained_by(self, optimizer: Optimizer) -> list[nn.Module]:
        own = set(params_of(optimizer))
        alive = (model for one in self._models if (model := one()) is not None)
        return [model for model in alive if not own.isdisjoint(model.parameters())]


def strays() -> Strays:
    return _session.current.part(Strays)
