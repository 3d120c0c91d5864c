"""Random generators: their state, in a form that `weights_only=True` loads, and seeds for them."""

import contextlib
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from roundel._objects import broadcast_object
from roundel._recovery import randomness

T = TypeVar("T")
Seeds = dict[str, int]  # for some of the global generators, by their names in global_state()

KINDS = torch.Generator, *randomness.KINDS
ON_CPU = "python", "numpy", "torch"

_SEEDERS: dict[str, Callable[[int], object]] = {
    "python": random.seed,
    "numpy": np.random.seed,
    "torch": torch.default_generator.manual_seed,
    "gpu": torch.cuda.manual_seed,
}
_END: Any = object()


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return randomness.state_of(generator)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    else:
        randomness.set_state(generator, state)


def cpu_state() -> dict[str, Any]:
    return {**randomness.global_state(), "torch": torch.get_rng_state()}


def global_state() -> dict[str, Any]:
    """Of Python, NumPy, PyTorch's CPU, and the current GPU."""
    gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {**cpu_state(), "gpu": gpu}


def set_global_state(state: dict[str, Any]) -> None:
    randomness.set_global_state(state)
    torch.set_rng_state(state["torch"])
    if state["gpu"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["gpu"])


def seed_from(state: str | torch.Tensor) -> int:
    """A seed that follows from a generator's state. Unlike a draw, it leaves the state alone."""
    return zlib.crc32(state.encode() if isinstance(state, str) else bytes(state.tolist()))


def seeds_from(states: dict[str, Any]) -> Seeds:
    return {name: seed_from(state) for name, state in states.items() if state is not None}


def mixed(seeds: Seeds | int, *numbers: int) -> Seeds:
    """Derive new seeds from `seeds` and `numbers`. A single seed stands for all CPU generators."""
    by_name = dict.fromkeys(ON_CPU, seeds) if isinstance(seeds, int) else seeds
    # Python's and NumPy's, or the CPU's and the GPU's, must not end up with the same seed.
    places = {name: place for place, name in enumerate(_SEEDERS)}
    return {name: hash((seed, places[name], *numbers)) % 2**32 for name, seed in by_name.items()}


def seed_generators(seeds: Seeds) -> None:
    for name, seed in seeds.items():
        _SEEDERS[name](seed)


@contextlib.contextmanager
def seeded_for_a_while(seeds: Seeds) -> Iterator[None]:
    """Seed the global generators for the block, and restore all of them afterwards."""
    before = global_state()
    seed_generators(seeds)
    try:
        yield
    finally:
        set_global_state(before)


class OtherRandomness:
    """A reusable context in which the CPU's global generators give separate sequences.

    Entering and leaving both swap the states. So the program's own sequences continue after the
    block, and also inside a nested block.
    """

    def __init__(self, seeds: Seeds) -> None:
        self._other: tuple[Any, Any, torch.Tensor] = (
            random.Random(seeds["python"]).getstate(),
            np.random.RandomState(seeds["numpy"]).get_state(),
            torch.Generator().manual_seed(seeds["torch"]).get_state(),
        )

    def around_each(self, items: Iterator[T]) -> Iterator[T]:
        """Yield the items, producing each one inside this context."""
        while True:
            with self:
                item = next(items, _END)
            if item is _END:
                return
            yield item

    def _swap(self, *_exception: object) -> None:
        python, numpy, pytorch = self._other
        self._other = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)

    __enter__ = __exit__ = _swap


def shared_seed(generator: torch.Generator | None = None) -> int:
    """Return a seed drawn from rank 0's `generator`, or its global one. It is collective."""
    own = int(torch.randint(1 << 32, (), generator=generator, device="cpu"))
    seed: int = broadcast_object(own, 0, "a seed that all ranks share")
    return seed


@contextlib.contextmanager
def same_randomness() -> Iterator[None]:
    """Make Python, NumPy and PyTorch draw the same random numbers on all ranks in a `with` block.

    Once training has begun, `prepare()` gives each rank its own random numbers. Use this block for
    draws that must still agree, such as the split for the next fold. Every rank must enter it.
    Afterwards each rank's own random sequences continue.

    ```python
    with hvd.same_randomness():
        training, validation = random_split(data, [0.8, 0.2])
    ```
    """
    seeds = mixed(shared_seed())
    if torch.cuda.is_initialized():
        seeds["gpu"] = seeds["torch"] ^ 1
    with seeded_for_a_while(seeds):
        yield


def shared_randomness(generator: torch.Generator | None = None) -> OtherRandomness:
    """Return random sequences that are the same on all ranks. It is collective."""
    return OtherRandomness(dict.fromkeys(ON_CPU, shared_seed(generator)))
