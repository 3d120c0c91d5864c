"""Undoes the changes that a program makes in place to the values of an elastic state."""

import contextlib
import pickle
from typing import Any

import cloudpickle


class Snapshots:
    """A pickle of each saved value, since `state.losses.append(x)` changes the saved list too."""

    def __init__(self) -> None:
        self._taken: dict[str, tuple[Any, bytes]] = {}

    def take(self, values: dict[str, Any]) -> None:
        self._taken = {}
        for name, value in values.items():
            with contextlib.suppress(Exception):  # a commit or a sync refuses it, with the cause
                self._taken[name] = value, cloudpickle.dumps(value)

    def undo_changes(self, values: dict[str, Any]) -> None:
        """Replace each value that has changed since `take()` with a copy of what it was.

        The others stay the same objects, so a list of a model's parameters is still the model's.
        """
        for name, (value, pickled) in self._taken.items():
            if values.get(name) is value and cloudpickle.dumps(value) != pickled:
                values[name] = pickle.loads(pickled)
        self.take(values)
