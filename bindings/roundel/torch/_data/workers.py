"""Seeds the random generators in a loader's worker processes.

A worker's generators cannot be saved. If they are seeded for each batch, or for each pass, a
resumed run gets the numbers that an unbroken one would.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from roundel.torch._data.randomness import Seeds, cpu_state, mixed, seed_generators, seeds_from

# In a persistent worker, what its generators were when it had started. It belongs to that process.
_after_start: Seeds = {}


class Seeded:
    """Stands for the indices of a batch on their way to a worker.

    The worker unpickles it just before it loads the batch, and so seeds itself and gets `indices`.
    A wrapper around the data set would be in the way of the program's `worker_init_fn`.
    """

    def __init__(self, indices: Any, seeds: Seeds) -> None:
        self._arguments = indices, seeds

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_for_batch, self._arguments


class SeededPass:
    """Like Seeded, but for the message that starts a persistent worker's next pass."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_for_pass, (self._number,)


def start_for_batches(own_start: Callable[[int], None] | None, seeds: Seeds, worker: int) -> None:
    """A `worker_init_fn`. The program's own may seed further generators from the worker's seed."""
    seeds = mixed(seeds, worker)
    seed_generators(seeds)
    object.__setattr__(get_worker_info(), "seed", seeds["torch"])
    if own_start is not None:
        own_start(worker)


def start_for_passes(own_start: Callable[[int], None] | None, number: int, worker: int) -> None:
    """A `worker_init_fn`. Workers that the program's own seeds alike stay so in every pass."""
    if own_start is not None:
        own_start(worker)
    _after_start.update(seeds_from(cpu_state()))
    _seed_for_pass(number)


def _seed_for_batch(indices: Any, seeds: Seeds) -> Any:
    seed_generators(seeds)
    return indices


def _seed_for_pass(number: int) -> None:
    seed_generators(mixed(_after_start, number))
