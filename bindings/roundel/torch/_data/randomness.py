"""Lets the global generators give another sequence, for a while."""

import random
from typing import Any

import numpy as np
import torch

from roundel._objects import broadcast_object


class OtherRandomness:
    """A context that can be entered many times. The program's own sequences go on after it.

    Entered inside itself, it gives the program's again.
    """

    def __init__(self, seed: int) -> None:
        self._other: tuple[Any, Any, torch.Tensor] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed % (1 << 32)).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    def _swap(self, *_exception: object) -> None:
        python, numpy, pytorch = self._other
        self._other = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)

    __enter__ = __exit__ = _swap


def shared_randomness(generator: torch.Generator | None = None) -> OtherRandomness:
    """Collective. Rank 0's `generator`, or its global one, gives all ranks their seed."""
    own = int(torch.randint(1 << 32, (), generator=generator, device="cpu"))
    return OtherRandomness(broadcast_object(own, 0, "the seed of a prepared loader"))
