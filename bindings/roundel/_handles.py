"""The integers that asynchronous calls return."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from roundel import _core

_numbers = itertools.count(1)
# An operation and its result, or a list of them and the function that makes theirs. They are not
# kept as pairs: with many in flight, an object for each would set off full garbage collections.
_awaited: dict[int, _core.Pending | list[_core.Pending]] = {}
_results: dict[int, Any] = {}


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return at once."""
    awaited = _awaited.get(handle)
    if awaited is None:
        raise ValueError(f"{handle!r} is not a handle, or has been synchronized already")
    return all(one.done() for one in awaited) if isinstance(awaited, list) else awaited.done()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call and return its result; None for a handle already used."""
    result: Any = _results.get(handle)
    awaited = _awaited.get(handle)
    if awaited is None:
        return None
    try:
        if isinstance(awaited, list):
            wait_for_all(awaited)
        else:
            awaited.wait()
    except _core.CollectiveError:
        # And not after Ctrl-C, when the operation is still in flight and its handle still good.
        _forget(handle)
        raise
    _forget(handle)
    return result() if isinstance(awaited, list) else result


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


def track(pending: _core.Pending, result: object) -> int:
    handle = next(_numbers)
    _results[handle], _awaited[handle] = result, pending
    return handle


def track_all(pendings: Sequence[_core.Pending], make_result: Callable[[], object]) -> int:
    handle = next(_numbers)
    _results[handle], _awaited[handle] = make_result, list(pendings)
    return handle


def forget_all() -> None:
    _awaited.clear()
    _results.clear()


def _forget(handle: int) -> None:
    _awaited.pop(handle, None)
    _results.pop(handle, None)
