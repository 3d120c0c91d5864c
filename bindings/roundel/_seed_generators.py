"""Gives each rank its own dropout masks, noise and augmentation in Keras.

A SeedGenerator's state is left as it is, so it may be broadcast. This rank's offset is added to
each seed that a layer or a training step draws from it. Other draws, such as those of a seeded
split of the data, agree between ranks.
"""

import contextvars
import functools
import sys
from typing import Any

from roundel import _core, _extras

is_in_training_step = contextvars.ContextVar("is_in_training_step", default=False)


def offset_of_rank() -> int:
    """A number to add to a seed: 0 on rank 0, and otherwise far from any other rank's."""
    rank = _core.placement().rank if _core.is_initialized() else 0
    return rank * 0x9E3779B1 % 2**29  # Fibonacci hashing, with room left in an int32


def install() -> None:
    """Wrap SeedGenerator for the whole process, if Keras 3 has been imported."""
    if "keras" in sys.modules and not _extras.why_too_old("keras"):
        _wrap_next()


@functools.cache
def _wrap_next() -> None:
    import keras

    from roundel._compat.keras import is_in_layer

    stock = keras.random.SeedGenerator.next

    @functools.wraps(stock)
    def draw(generator: Any, ordered: bool = True) -> Any:
        seed = stock(generator, ordered)
        return seed + offset_of_rank() if is_in_layer() or is_in_training_step.get() else seed

    keras.random.SeedGenerator.next = draw
