"""Shares out work of different sizes among ranks."""

import heapq
from collections.abc import Mapping, Sequence


def assign(costs: Sequence[float], loads: Mapping[int, float]) -> list[int]:
    """Return the rank that gets each piece of work, given the ranks' `loads` so far.

    The costliest piece goes first, each to the least loaded rank. The highest load is then within
    4/3 of the best possible.
    """
    owners = [0] * len(costs)
    ranks = sorted((load, 0, rank) for rank, load in loads.items())
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, count, owners[index] = ranks[0]
        heapq.heapreplace(ranks, (load + costs[index], count + 1, owners[index]))
    return owners
