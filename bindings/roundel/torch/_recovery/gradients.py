"""The gradients that no step has used yet, which a save part-way through an accumulation keeps."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from roundel import _core
from roundel._basics import Average, Sum
from roundel._compat.torch import (
    drop_gradients_held_by_fsdp,
    gradients_held_by_fsdp,
    never_compiled,
    version_of,
)
from roundel._core import Change, Marks
from roundel._process_sets import global_process_set
from roundel.torch._recovery.dtensors import averaged_like, is_dtensor, laid_out_like
from roundel.torch._recovery.outlines import Unpacker
from roundel.torch._training.hooking import takes_hooks
from roundel.torch._training.options import params_of
from roundel.torch._training.reducer import Progress, Reducer
from roundel.torch._training.watch import owner_of

# Stands for a gradient that zero_grad(set_to_none=False) has left. Unlike None, it makes a step
# move a parameter that no pass has reached.
_ZERO = "zero"

# For optimizers that have no reducer to ask. The hooks stay as long as the optimizers do.
_after_step: weakref.WeakKeyDictionary[torch.optim.Optimizer, Marks | None] = (
    weakref.WeakKeyDictionary()
)


def follow_steps(optimizer: torch.optim.Optimizer) -> None:
    """Note from now on which gradients a step has used, so that those need not be saved."""
    if takes_hooks(optimizer) and optimizer not in _after_step and _reducer_of(optimizer) is None:
        _after_step[optimizer] = None
        optimizer.register_step_post_hook(_note_step)


def describe(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """This rank's gradients, in the order of the groups, and its place in the accumulation."""
    params, reducer = params_of(optimizer), _reducer_of(optimizer)
    held = gradients_held_by_fsdp(params)
    if reducer is not None:
        progress = Progress(*reducer.progress())
    else:
        marks = _after_step.get(optimizer)
        is_pending = bool(held) or marks is None or marks.change() is not Change.NONE
        progress = Progress(0, is_pending, False)
    whole = [_with_held(param, held[param]) if param in held else param.grad for param in params]
    gradients = [_worth_saving(gradient, progress.is_pending) for gradient in whole]
    return {
        "progress": tuple(progress._replace(is_pending=any(map(_has_values, gradients)))),
        "gradients": gradients,
        # These need no more reducing, and so suit any number of ranks as they are.
        "is_final": [progress.are_totals or is_dtensor(one) for one in gradients],
    }


def note_same_on_all_ranks(optimizer: torch.optim.Optimizer, described: dict[str, Any]) -> None:
    """Mark gradients that are equal on all ranks as final, such as those that DDP has reduced.

    Averaging them again would not change them.
    """
    if getattr(optimizer, "op", Average) != Sum:
        described["is_final"] = [True] * len(described["gradients"])


def clear(optimizer: torch.optim.Optimizer) -> None:
    params = params_of(optimizer)
    drop_gradients_held_by_fsdp(params)
    for param in params:
        param.grad = None


class Restored:
    """Keeps an optimizer's restored gradients until the training loop continues.

    A script that resumes within an epoch first runs the lines above its loop again. A zero_grad()
    there would clear gradients that an uninterrupted run still had.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, progress: Progress) -> None:
        self._optimizer, self._progress = optimizer, progress
        self._marks = [(param, version_of(param), param.grad) for param in params_of(optimizer)]
        self._as_given = Marks(params_of(optimizer))

    def put_back_if_cleared(self) -> None:
        has_stepped = any(version_of(param) != version for param, version, _ in self._marks)
        if has_stepped or self._as_given.change() is not Change.IN_PLACE:
            return
        if survivors := self._as_given.survivors():
            if not any(map(_has_values, (_worth_saving(one.grad, True) for one in survivors))):
                raise RuntimeError(
                    "the run was saved part-way through an accumulation, and "
                    "zero_grad(set_to_none=False) has erased the restored gradients before the "
                    "loop could use them. Before the loop, call zero_grad() without that argument"
                )
            return
        for param, _, gradient in self._marks:
            param.grad = gradient
        _resume(self._optimizer, self._progress)


def check_fit(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any], saved_size: int) -> None:
    """Raise unless the rest of the accumulation will reduce the gradients as they were meant."""
    rows = zip(params_of(optimizer), saved["gradients"], saved["is_final"], strict=False)
    unreduced = [param for param, one, is_final in rows if _has_values(one) and not is_final]
    if any(map(is_dtensor, unreduced)):
        raise ValueError("FSDP cannot load gradients that have not been reduced yet")
    is_sum = getattr(optimizer, "op", Average) in (Average, Sum)
    set_id = getattr(optimizer, "process_set", global_process_set).process_set_id
    if unreduced and saved_size != _core.placement().size and not (is_sum and set_id == 0):
        raise ValueError(
            "its gradients are not a sum over all ranks, so it can only be resumed with "
            f"{saved_size} ranks"
        )


def expect(
    optimizer: torch.optim.Optimizer,
    saved: Sequence[Mapping[str, Any]],
    saved_size: int,
    unpacker: Unpacker,
    taken: set[torch.Tensor],
) -> Callable[[], None]:
    """Arrange to restore the gradients, and return the function to call once they have arrived.

    `saved` has the result of `describe()` from each rank that this one takes over from, or for a
    new rank from rank 0. Their sum is weighted so that the reduction gives the same result as
    before. `taken` holds the parameters that another optimizer has already restored.
    """
    placement, first = _core.placement(), saved[0]
    is_sum = getattr(optimizer, "op", Average) == Sum
    weight = 1.0 if is_sum else placement.size / saved_size
    for index, param in enumerate(params_of(optimizer)[: len(first["gradients"])]):
        if param in taken:
            continue
        taken.add(param)
        parts, factor = [one["gradients"][index] for one in saved], weight
        if first["is_final"][index]:
            parts, factor = parts[:1], 1.0
        elif placement.rank >= saved_size:
            parts = [_ZERO if isinstance(parts[0], str) else None]
        for part in parts:
            if isinstance(part, str):
                _add(param, 1.0, torch.zeros_like(param.detach(), dtype=_gradient_dtype(param)))
            elif part is not None:
                unpacker.when_arrived(part, functools.partial(_add, param, factor))

    return functools.partial(_resume, optimizer, Progress(*first["progress"]))


def _resume(optimizer: torch.optim.Optimizer, progress: Progress) -> None:
    if (reducer := _reducer_of(optimizer)) is not None:
        reducer.resume(progress)
    elif optimizer in _after_step:
        _after_step[optimizer] = None


def _with_held(param: torch.Tensor, held: torch.Tensor | None) -> torch.Tensor:
    """The gradient that FSDP would leave if it reduced now. It is collective."""
    if held is None:
        raise RuntimeError(
            "FSDP is holding unreduced gradients that cannot be saved. That happens with tensor "
            "parallelism, set_requires_all_reduce(False) or a gradient divide factor. Save after "
            "optimizer.step(), or let every backward pass reduce its gradients"
        )
    mean = averaged_like(param, held.detach().to(_gradient_dtype(param)))
    return mean if param.grad is None else mean + param.grad


def _add(param: torch.Tensor, factor: float, part: torch.Tensor) -> None:
    if not is_dtensor(part):
        part = laid_out_like(param, part.to(_gradient_dtype(param)))
    if factor != 1:
        part = part * factor
    if param.grad is None:
        param.grad = part
    else:
        param.grad = part + param.grad if param.grad.is_sparse else param.grad.add_(part)


def _has_values(saved: object) -> bool:
    return saved is not None and not isinstance(saved, str)


def _gradient_dtype(param: torch.Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


def _worth_saving(gradient: torch.Tensor | None, is_pending: bool) -> torch.Tensor | str | None:
    if gradient is None:
        return None
    if not gradient.is_sparse and not is_dtensor(gradient) and not gradient.any():
        return _ZERO
    return gradient.detach() if is_pending else None


def _reducer_of(optimizer: torch.optim.Optimizer) -> Reducer | None:
    """Return the optimizer's reducer. Looking at its parameters also works through wrappers."""
    owners = map(owner_of, params_of(optimizer))
    return next((owner for owner in owners if isinstance(owner, Reducer)), None)


@never_compiled
def _note_step(optimizer: torch.optim.Optimizer, *_call: object) -> None:
    if optimizer in _after_step:
        _after_step[optimizer] = Marks(params_of(optimizer))
