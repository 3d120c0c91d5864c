"""Tells what the program has done to gradients since Roundel last saw them."""

import enum
import math
import weakref

import torch

from roundel._compat.torch import foreach_norm, raw_values, version_of


class Change(enum.Enum):
    NONE = enum.auto()
    IN_PLACE = enum.auto()  # or set to None
    REPLACED = enum.auto()


class Snapshot:
    """It cannot see writes through `.data`, which PyTorch does not count."""

    def __init__(self, params: list[torch.Tensor]) -> None:
        self._marks = [
            (param, None, 0)
            if (gradient := param.grad) is None
            else (param, weakref.ref(gradient), version_of(gradient))
            for param in params
        ]

    def change(self) -> Change:
        change = Change.NONE
        for param, marked, version in self._marks:
            gradient = param.grad
            if gradient is None:
                if marked is not None:
                    change = Change.IN_PLACE
            elif marked is None or marked() is not gradient:
                return Change.REPLACED
            elif version_of(gradient) != version:
                change = Change.IN_PLACE
        return change

    def survivors(self) -> list[torch.Tensor]:
        """The parameters that still have the same gradient, changed or not."""
        return [
            param
            for param, marked, _ in self._marks
            if marked is not None and param.grad is not None and marked() is param.grad
        ]

    def is_dropped(self) -> bool:
        """Whether there were gradients, and none is left."""
        return any(marked for _, marked, _ in self._marks) and not self.survivors()


class MeasuredSnapshot(Snapshot):
    """Taking it does not wait for a GPU."""

    def __init__(self, params: list[torch.Tensor]) -> None:
        super().__init__(params)
        self._norms = _norms_of(params)

    def forget(self, param: torch.Tensor) -> None:
        """For a gradient that autograd has changed, and not the program."""
        self._marks = [mark for mark in self._marks if mark[0] is not param]
        self._norms.pop(param, None)

    def growth(self) -> float:
        """The gradients' norm over what it was, or 1 if that cannot be told."""
        before, now = _total_of(self._norms), norm_of(list(self._norms))
        return now / before if before != 0 and math.isfinite(before + now) else 1.0


def norm_of(params: list[torch.Tensor]) -> float:
    """Of all their gradients together."""
    return _total_of(_norms_of(params))


def _norms_of(params: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    with torch.no_grad():
        values = {
            param: raw_values(gradient.coalesce()) if gradient.is_sparse else gradient
            for param in params
            if (gradient := param.grad) is not None
        }
        norms = foreach_norm(list(values.values())) if values else ()
    return dict(zip(values, norms, strict=True))


def _total_of(norms: dict[torch.Tensor, torch.Tensor]) -> float:
    return math.hypot(*map(float, norms.values()))
