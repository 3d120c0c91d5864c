"""Which gradients travel together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from roundel._horovod.util import split_list
from roundel.torch._state import NamedTensors
from roundel.torch._training.options import Groups


@dataclass(eq=False)
class Bucket:
    params: list[torch.Tensor]
    labels: list[str]


def plan_buckets(named: NamedTensors, size: int, groups: Groups = None) -> Sequence[Bucket]:
    """Cut the parameters into buckets of about `size` bytes, last parameter first.

    That is roughly the order in which backward produces gradients. It depends on nothing that
    happens at run time, so every rank and every rerun has the same buckets. Each of `groups` is a
    bucket of any size.
    """
    if isinstance(groups, int):
        groups = split_list([param for _, param in named], groups)
    label_of = {param: label for label, param in named}
    buckets = []
    for group in groups or ():
        if members := [param for param in group if param in label_of]:
            buckets.append(Bucket(members, [label_of.pop(param) for param in members]))
    filled = size
    for param, label in reversed(label_of.items()):
        if filled >= size:
            buckets.append(Bucket([], []))
            filled = 0
        buckets[-1].params.append(param)
        buckets[-1].labels.append(label)
        filled += param.numel() * param.element_size()
    return buckets
