"""The state of Python's and NumPy's generators, as text."""

import json
import random
from typing import Any

import numpy as np

KINDS = random.Random, np.random.Generator, np.random.RandomState


def state_of(generator: Any) -> str:
    """`generator` is of one of KINDS, or the module `random` or `numpy.random`."""
    if hasattr(generator, "getstate"):
        state = generator.getstate()
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)


def set_state(generator: Any, text: str) -> None:
    state = json.loads(text)
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def global_state() -> dict[str, Any]:
    return {"python": state_of(random), "numpy": state_of(np.random)}


def set_global_state(state: dict[str, Any]) -> None:
    set_state(random, state["python"])
    set_state(np.random, state["numpy"])
