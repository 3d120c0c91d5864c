"""Gives the plain values of an elastic state back to the program.

They come back as unpickled copies. But an optimizer trains the parameters that it was given, and
not copies of them, so any parameters and modules inside a value have to stay the same objects.
"""

import contextlib
import pickle
from typing import Any

import cloudpickle


def keeping_parameters(live: Any, copy: Any, seen: set[int] | None = None) -> Any:
    """Return `copy`, with the parameters and modules of `live` in place of its own.

    Those are first given the contents that they have in `copy`.
    """
    seen = set() if seen is None else seen
    if copy is live or id(copy) in seen:
        return copy
    if _has_same_form(live, copy):
        if not (getattr(live, "requires_grad", False) and live.is_leaf):
            return copy
        live.detach().copy_(copy.detach())
        return live
    if type(copy) is not type(live) or isinstance(live, type):
        return copy
    if hasattr(type(live), "load_state_dict"):
        live.load_state_dict(copy.state_dict())
        return live
    if type(copy) is tuple and len(copy) == len(live):
        return tuple(keeping_parameters(*pair, seen) for pair in zip(live, copy, strict=True))
    old, new = _parts_of(live), _parts_of(copy)
    keys = range(min(len(old), len(new))) if isinstance(new, list) else [*old.keys() & new.keys()]
    if keys:
        seen.add(id(copy))
    for key in keys:
        new[key] = keeping_parameters(old[key], new[key], seen)
    return copy


class Snapshots:
    """A pickle of each saved value, since `state.losses.append(x)` changes the saved list too."""

    def __init__(self) -> None:
        self._taken: dict[str, tuple[Any, bytes]] = {}

    def take(self, values: dict[str, Any]) -> None:
        pickles = {name: _pickled(value) for name, value in values.items()}
        self._taken = {name: (values[name], one) for name, one in pickles.items() if one}

    def undo_changes(self, values: dict[str, Any]) -> None:
        """Put each value that has changed since `take()` back as it was."""
        for name, (value, pickled) in self._taken.items():
            if values.get(name) is value and _pickled(value) != pickled:
                values[name] = _refilled(value, keeping_parameters(value, pickle.loads(pickled)))
        self.take(values)


def _pickled(value: Any) -> bytes | None:
    """None if it cannot be pickled. A commit or a sync then refuses it, and gives the cause."""
    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(value))
    return None


def _refilled(live: Any, copy: Any) -> Any:
    """Return a container or an array with the contents of `copy`, and anything else as `copy`."""
    if copy is live:
        return live
    if type(live) is list:
        live[:] = copy
    elif type(live) in (dict, set):
        live.clear()
        live.update(copy)
    elif _has_same_form(live, copy) and not getattr(live, "requires_grad", False):
        live[...] = copy
    else:
        return copy
    return live


def _parts_of(value: Any) -> Any:
    """A list or a dict itself, and for any other object the dict of its attributes."""
    return value if isinstance(value, list | dict) else getattr(value, "__dict__", {})


def _has_same_form(one: Any, other: Any) -> bool:
    """Whether both are arrays or tensors, of one shape and dtype."""
    are_arrays = all(hasattr(type(value), "__dlpack__") for value in (one, other))
    return are_arrays and (one.shape, one.dtype) == (other.shape, other.dtype)
