"""Tells losses and layers that they are inside a training step that several ranks take together."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from roundel._process_sets import ProcessSet
from roundel._seed_generators import is_in_training_step


@dataclass(eq=False)
class Step:
    """One call of a model's train_function, which may trace or run several steps."""

    name: str
    process_set: ProcessSet
    # This rank's rows over the mean of the ranks' rows, once a loss has counted them.
    weight_of_rows: Any = None


current: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


@dataclass(eq=False)
class TrainFunction:
    """A model's train_function, with a `current` step while it runs."""

    stock: Callable[..., Any]
    name: str
    process_set: ProcessSet

    def __call__(self, *arguments: Any) -> Any:
        step = Step(self.name, self.process_set)
        with setting(current, step), setting(is_in_training_step, True):
            return self.stock(*arguments)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)


@contextlib.contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute or a method of one object, unseen by Keras's tracking of attributes."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes |= before
