"""The integers that asynchronous calls return."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from roundel import _core

_numbers = itertools.count(1)
_in_flight: dict[int, tuple[Sequence[_core.Pending], Callable[[], object]]] = {}


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return at once."""
    entry = _in_flight.get(handle)
    if entry is None:
        raise ValueError(f"{handle!r} is not a handle, or has been synchronized already")
    return all(pending.done() for pending in entry[0])


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call and return its result; None for a handle already used."""
    entry = _in_flight.get(handle)
    if entry is None:
        return None
    pendings, result = entry
    try:
        wait_for_all(pendings)
    except _core.CollectiveError:
        # And not after Ctrl-C, when the operation is still in flight and its handle still good.
        _in_flight.pop(handle, None)
        raise
    _in_flight.pop(handle, None)
    return result()


def wait_for_all(pendings: Sequence[_core.Pending]) -> None:
    """All end before the first error is raised, so that their names are free again."""
    errors = []
    for pending in pendings:
        try:
            pending.wait()
        except _core.CollectiveError as error:
            errors.append(error)
    if errors:
        raise errors.pop(0)


def track(pendings: Sequence[_core.Pending], result: Callable[[], object]) -> int:
    handle = next(_numbers)
    _in_flight[handle] = (pendings, result)
    return handle


def forget_all() -> None:
    _in_flight.clear()
