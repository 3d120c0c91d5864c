"""Buckets of parameters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from roundel._buckets import cut_into_buckets
from roundel._options import Groups, indices_in_groups
from roundel.torch._state import NamedTensors


@dataclass(eq=False)
class Bucket:
    params: list[torch.Tensor]
    labels: list[str]


def plan_buckets(named: NamedTensors, size: int, groups: Groups = None) -> Sequence[Bucket]:
    params = [param for _, param in named]
    sizes = [param.numel() * param.element_size() for param in params]
    return [
        Bucket([params[place] for place in places], [named[place][0] for place in places])
        for places in cut_into_buckets(sizes, size, indices_in_groups(groups, params, id))
    ]
