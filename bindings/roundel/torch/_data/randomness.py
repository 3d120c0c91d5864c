"""Lets all ranks draw the same numbers from the global generators, for a while."""

import random
from typing import Any

import numpy as np
import torch

from roundel._objects import broadcast_object


class SharedRandomness:
    """A context that can be entered many times. The program's own sequences go on after it."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        """Collective. Rank 0's `generator`, or its global one, gives the seed."""
        own = int(torch.randint(1 << 32, (), generator=generator, device="cpu"))
        seed = broadcast_object(own, 0, "the seed of a prepared loader")
        self._other: tuple[Any, Any, torch.Tensor] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    def _swap(self, *_exception: object) -> None:
        python, numpy, pytorch = self._other
        self._other = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)

    __enter__ = __exit__ = _swap
