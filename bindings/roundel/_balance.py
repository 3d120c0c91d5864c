"""Shares out work of different sizes among ranks."""

import heapq
from collections.abc import Mapping, Sequence


def assign(costs: Sequence[float], loads: Mapping[int, float]) -> list[int]:
    """The rank for each cost, from those that have `loads` already.

    The dearest go first, each to the rank that has least, which is within 4/3 of the best.
    """
    owners = [0] * len(costs)
    ranks = sorted((load, 0, rank) for rank, load in loads.items())
    for place in sorted(range(len(costs)), key=lambda place: -costs[place]):
        load, count, owners[place] = ranks[0]
        heapq.heapreplace(ranks, (load + costs[place], count + 1, owners[place]))
    return owners
