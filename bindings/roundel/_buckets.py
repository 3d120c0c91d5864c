"""Divides gradients into buckets, each of which is reduced as one operation."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def split_list(l: Sequence[T], n: int) -> list[Sequence[T]]:  # noqa: E741 - Horovod's names
    """Cut `l` into `n` consecutive runs, of which the first ones take the remainder."""
    length, longer = divmod(len(l), n)
    ends = [run * length + min(run, longer) for run in range(n + 1)]
    return [l[begin:end] for begin, end in itertools.pairwise(ends)]


def cut_into_buckets(
    sizes: Sequence[int], limit: int, groups: int | Sequence[Sequence[int]] | None = None
) -> list[list[int]]:
    """Return the indices of tensors with these sizes, in buckets of about `limit` bytes.

    The last tensors come first, which is roughly the order in which backward produces gradients.
    The buckets depend on nothing that happens at run time, so every rank and every rerun has the
    same ones. `groups` is Horovod's argument: each of them is one bucket, of any size.
    """
    indices = range(len(sizes))
    given = split_list(indices, groups) if isinstance(groups, int) else groups or ()
    buckets = [list(group) for group in given if group]
    taken = {index for bucket in buckets for index in bucket}
    filled = limit
    for index in reversed(indices):
        if index in taken:
            continue
        if filled >= limit:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += sizes[index]
    return buckets
