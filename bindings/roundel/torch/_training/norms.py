"""Gradient norms, by which Roundel detects that a program has clipped or scaled gradients."""

import math
from typing import NamedTuple

import torch

from roundel._compat.torch import foreach_norm, raw_values

Norms = dict[torch.Tensor, torch.Tensor]  # by parameter


def norms_of(params: list[torch.Tensor]) -> Norms:
    """Return the norm of each gradient, as a tensor, without waiting for a GPU."""
    with torch.no_grad():
        values = {
            param: raw_values(gradient.coalesce()) if gradient.is_sparse else gradient
            for param in params
            if (gradient := param.grad) is not None
        }
        norms = foreach_norm(list(values.values())) if values else ()
    return dict(zip(values, norms, strict=True))


def total_of(norms: Norms) -> float:
    return math.hypot(*map(float, norms.values()))


class Scaling(NamedTuple):
    """How the total norm of some gradients has changed since it was measured."""

    factor: float  # their norm over what it was, or 1 if that cannot be told
    norm: float

    @staticmethod
    def since(norms: Norms) -> "Scaling":
        before, now = total_of(norms), total_of(norms_of(list(norms)))
        return Scaling(now / before if before != 0 and math.isfinite(before + now) else 1.0, now)

    def is_by_count(self) -> bool:
        """Whether the factor is 1/k for an integer k. A float32 norm can tell up to k = 100,000."""
        count = round(1 / self.factor) if self.factor else 0
        return 1 < count <= 100_000 and abs(1 / self.factor - count) <= min(1e-5 * count, 0.03)
