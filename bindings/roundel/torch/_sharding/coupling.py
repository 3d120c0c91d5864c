"""Finds out whether an optimizer updates each parameter independently, as sharding requires.

PyTorch's own optimizers are known. Any other is tested on copies with tiny parameters. One copy
takes a few steps with all gradients, and others with every second gradient or with none. The
parameters that have gradients in both must end up the same.
"""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from roundel._compat.torch import HOOKS_SUFFIX, global_step_hooks
from roundel.torch._training.hooking import takes_hooks
from roundel.torch._training.options import params_of

_STEPS = 4
_LONGEST_SIDE = 3
_PARTS = slice(0, None, 2), slice(1, None, 2), slice(0)  # a rank may own nothing of a group
# Gradients of very different sizes set off any clipping by a joint norm.
_SCALES = 1e-2, 1e2


def refuse_coupling(optimizer: Optimizer) -> None:
    if reason := _find_coupling(optimizer):
        raise ValueError(
            f"shard=True needs an optimizer that updates each parameter by itself, but "
            f"{type(optimizer).__name__} {reason}. Leave out shard=True"
        )


def _find_coupling(optimizer: Optimizer) -> str:
    if isinstance(optimizer, torch.optim.LBFGS):
        return "searches along one direction for all parameters"
    if type(optimizer).__module__.startswith("torch.optim"):
        return ""
    wraps = any(isinstance(value, Optimizer) for value in vars(optimizer).values())
    if wraps or not takes_hooks(optimizer):
        return "wraps another optimizer, whose state Roundel cannot divide"
    if callable(getattr(optimizer, "eval", None)):  # as the schedule-free ones have
        return "has an eval() method, which needs the state of all parameters on every rank"
    try:
        with torch.random.fork_rng([]), _without_global_hooks():
            whole = _Trial(optimizer, slice(None))
            parts = [_Trial(optimizer, part) for part in _PARTS]
    except Exception as error:
        return (
            "could not be checked for that, because a trial step on small tensors failed "
            f"({type(error).__name__}: {error})"
        )
    if not all(part.agrees_with(whole) for part in parts):
        return "gives a different result when some parameters have no gradient"
    return ""


@contextlib.contextmanager
def _without_global_hooks() -> Iterator[None]:
    """Remove the global step hooks for a while, or the report would count the trial's steps."""
    saved = [dict(table) for table in global_step_hooks]
    try:
        for table in global_step_hooks:
            table.clear()
        yield
    finally:
        for table, hooks in zip(global_step_hooks, saved, strict=True):
            table.update(hooks)


class _Trial:
    """A small copy of an optimizer, after some steps in which only `part` had gradients."""

    def __init__(self, optimizer: Optimizer, part: slice) -> None:
        small, self._params = _small_copy(optimizer)
        self._part = range(len(self._params))[part]
        self._starts = [param.detach().clone() for param in self._params]
        for step in range(_STEPS):
            for index in self._part:
                noise = _noise_like(self._params[index], _STEPS * index + step + 1)
                self._params[index].grad = noise * _SCALES[index % 2]
            small.step()
        saved = small.state_dict()
        self._states = [small.state.get(param) for param in self._params]
        unowned = {key: one for key, one in saved["state"].items() if not isinstance(key, int)}
        self._rest = {**saved, "state": unowned}

    def agrees_with(self, whole: "_Trial") -> bool:
        return _are_close(self._rest, whole._rest) and all(
            _are_close((param, self._states[at]), (whole._params[at], whole._states[at]))
            if at in self._part
            else _are_close(param, self._starts[at])
            for at, param in enumerate(self._params)
        )


def _small_copy(optimizer: Optimizer) -> tuple[Optimizer, list[torch.Tensor]]:
    substitutes: dict[int, Any] = {}  # by the id of the original, as deepcopy takes them
    params = []
    for param in params_of(optimizer):
        corner = tuple(slice(_LONGEST_SIDE) for _ in param.shape)
        substitutes[id(param)] = small = _noise_like(param[corner], 0).requires_grad_()
        params.append(small)
        for value in optimizer.state.get(param, {}).values():
            if isinstance(value, torch.Tensor) and value.shape == param.shape:
                substitutes[id(value)] = value.detach()[corner].clone()
    # Hooks and a scheduler's wrapper belong to the original.
    attributes: dict[str, Any] = {
        name: OrderedDict() if name.endswith(HOOKS_SUFFIX) else value
        for name, value in vars(optimizer).items()
        if name != "step"
    }
    small_optimizer = object.__new__(type(optimizer))
    vars(small_optimizer).update(copy.deepcopy(attributes, substitutes))
    for group in small_optimizer.param_groups:
        if "lr" in group and not group["lr"]:  # as at the start of a warm-up
            group["lr"] = 1e-2
        # One parameter cannot show coupling, and the program may add more later.
        if len(params) == 1 and group["params"]:
            twin, state = copy.deepcopy((params[0], small_optimizer.state.get(params[0])))
            params.append(twin)
            group["params"].append(twin)
            small_optimizer.state.update({twin: state} if state else {})
    return small_optimizer, params


def _noise_like(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)


def _are_close(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_are_close(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_are_close, one, other))
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.shape == other.shape and torch.allclose(one, other, 1e-6, 0, equal_nan=True)
    # Other objects have been copied, and so are never equal.
    return one == other if isinstance(one, int | float | str) else type(one) is type(other)
