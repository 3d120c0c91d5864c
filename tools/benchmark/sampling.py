"""Sampling for a given time, with the same number of samples on every rank."""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

LONGEST_ROUND = 100  # samples
Sample = TypeVar("Sample")


def sample_for(
    seconds: float, sample: Callable[[], Sample], highest: Callable[[float], float], least: int = 5
) -> list[Sample]:
    """Takes samples until `seconds` have passed. `highest` is a Max reduction over the ranks.

    The ranks compare their clocks between short rounds. A count worked out from the first samples
    would not do, since a call can become a thousand times slower when other work takes the cores.
    """
    started = perf_counter()
    samples = [sample() for _ in range(least)]
    while highest(perf_counter() - started) < seconds:
        samples += [sample() for _ in range(min(len(samples) // 8 + 1, LONGEST_ROUND))]
    return samples
