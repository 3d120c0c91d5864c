"""The integers that asynchronous calls return."""

import itertools
from collections.abc import Callable
from typing import Any

from roundel import _core

_numbers = itertools.count(1)
_in_flight: dict[int, tuple[_core.Pending, Callable[[], object]]] = {}


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return at once."""
    entry = _in_flight.get(handle)
    if entry is None:
        raise ValueError(f"{handle!r} is not a handle, or has been synchronized already")
    return entry[0].done()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call and return its result; None for a handle already used."""
    entry = _in_flight.get(handle)
    if entry is None:
        return None
    pending, result = entry
    try:
        pending.wait()
    finally:
        # After Ctrl-C the operation is still in flight, and its handle still good.
        if pending.done():
            _in_flight.pop(handle, None)
    return result()


def track(pending: _core.Pending, result: Callable[[], object]) -> int:
    handle = next(_numbers)
    _in_flight[handle] = (pending, result)
    return handle


def forget_all() -> None:
    _in_flight.clear()
