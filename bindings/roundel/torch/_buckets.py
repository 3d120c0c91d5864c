"""Which gradients travel together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from roundel.torch._state import NamedTensors


@dataclass(eq=False)
class Bucket:
    params: list[torch.Tensor]
    labels: list[str]


def plan_buckets(named: NamedTensors, size: int) -> Sequence[Bucket]:
    """Cut the parameters into buckets of about `size` bytes, last parameter first.

    That is roughly the order in which backward produces gradients. It depends on nothing that
    happens at run time, so every rank and every rerun has the same buckets.
    """
    buckets: list[Bucket] = []
    filled = size
    for label, param in reversed(named):
        if filled >= size:
            buckets.append(Bucket([], []))
            filled = 0
        buckets[-1].params.append(param)
        buckets[-1].labels.append(label)
        filled += param.numel() * param.element_size()
    return buckets
