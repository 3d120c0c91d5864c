"""Puts hooks around an optimizer's step()."""

import functools
import types
from collections.abc import Callable
from typing import Any, Protocol

import torch

from roundel._compat.torch import PRE_HOOKS, STEP_HOOKS_LAST

Call = tuple[tuple[Any, ...], dict[str, Any]]
Closure = Callable[[], Any]

_WRAPPED_AROUND = "_roundel_before_step"


class StepHooks(Protocol):
    """The calls before and after a step. Both must be `never_compiled`."""

    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """Return new arguments for step(), or None to keep them. args[0] is the optimizer."""

    def after(self, *call: object) -> None: ...


def hook_step(optimizer: torch.optim.Optimizer, hooks: StepHooks) -> None:
    """Register step hooks, or wrap step() where such hooks are missing or could be stripped."""
    before, after = hooks.before, hooks.after
    if STEP_HOOKS_LAST and takes_hooks(optimizer):
        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(after)
        return
    inner = optimizer.step

    @functools.wraps(inner)  # which keeps the mark of a scheduler's own wrapper
    def step(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        args = (self, *args)
        args, kwargs = before(self, args, kwargs) or (args, kwargs)
        result = inner(*args[1:], **kwargs)
        after()
        return result

    vars(optimizer)["step"] = types.MethodType(step, optimizer)  # schedulers want a method
    vars(optimizer).setdefault(_WRAPPED_AROUND, []).append(before)


def join_step(optimizer: torch.optim.Optimizer, call: Call) -> Call:
    """Run the `before` hooks of an optimizer that was hooked during its current step().

    A wrapper around step() takes effect only from the next call on.
    """
    for before in vars(optimizer).get(_WRAPPED_AROUND, ()):
        call = before(optimizer, *call) or call
    return call


def with_closure(
    wrap: Callable[[Closure], Closure], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | None:
    """The arguments of step() with its closure wrapped, or None if it has none."""
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    if kwargs.get("closure") is not None:
        return args, {**kwargs, "closure": wrap(kwargs["closure"])}
    return None


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it supports hooks. Wrappers like Lookahead skip Optimizer.__init__(), and do not."""
    return PRE_HOOKS in vars(optimizer)
