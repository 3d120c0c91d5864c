"""The norms of gradients, which show what a program has done to them."""

import math
from typing import NamedTuple

import torch

from roundel._compat.torch import foreach_norm, raw_values

Norms = dict[torch.Tensor, torch.Tensor]  # by parameter


def norms_of(params: list[torch.Tensor]) -> Norms:
    """Taking them does not wait for a GPU."""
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
    """What has become of some gradients."""

    factor: float  # their norm over what it was, or 1 if that cannot be told
    norm: float

    @staticmethod
    def since(norms: Norms) -> "Scaling":
        before, now = total_of(norms), total_of(norms_of(list(norms)))
        return Scaling(now / before if before != 0 and math.isfinite(before + now) else 1.0, now)

    def is_by_count(self) -> bool:
        """A norm in float32 is exact enough to tell, up to 100,000."""
        count = round(1 / self.factor) if self.factor else 0
        return 1 < count <= 100_000 and abs(1 / self.factor - count) <= min(1e-5 * count, 0.03)
