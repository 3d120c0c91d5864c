"""The state of Python's and NumPy's generators, as text."""

import json
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from roundel import _core
from roundel._objects import broadcast_object

KINDS = random.Random, np.random.Generator, np.random.RandomState


def state_of(generator: Any) -> str:
    """Return a generator's state. It is one of KINDS, or the module `random` or `numpy.random`."""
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


def for_this_rank(saved: Any, saved_size: int, describe_now: Callable[[], Any]) -> Any:
    """Return the random state with which this rank resumes. It is collective.

    A rank that is new to the job has been given rank 0's `saved` state. It takes that for the
    generators which the program has seeded alike on both ranks, as for a shuffle that all must
    agree on, and keeps its own for the rest. `describe_now` returns the current states.
    """
    if _core.placement().size <= saved_size:
        return saved
    own = describe_now()
    first = broadcast_object(own, 0, "random state")
    return saved if _core.placement().rank < saved_size else _inherit(saved, own, first)


def _inherit(saved: Any, own: Any, first: Any) -> Any:
    if isinstance(saved, dict) and isinstance(own, dict):
        keys = saved.keys() & own.keys() & first.keys()
        return saved | {key: _inherit(saved[key], own[key], first[key]) for key in keys}
    if isinstance(saved, list) and isinstance(own, list):
        return list(map(_inherit, saved, own, first))
    return saved if saved is None or np.array_equal(own, first) else own


def global_state() -> dict[str, Any]:
    return {"python": state_of(random), "numpy": state_of(np.random)}


def set_global_state(state: dict[str, Any]) -> None:
    set_state(random, state["python"])
    set_state(np.random, state["numpy"])
