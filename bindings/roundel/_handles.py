"""The integer handles that asynchronous calls return, with poll() and synchronize()."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from roundel import _core, _session

# It lasts as long as the process, so that a handle from before shutdown() never names a new call.
_numbers = itertools.count(1)


def poll(handle: int) -> bool:
    """Return whether an asynchronous call has finished, without waiting for it.

    Args:
        handle: What an `_async` call has returned.

    Raises:
        ValueError: The handle is unknown, or has been passed to `synchronize()` already.
    """
    awaited = _session.current.works.get(handle)
    if awaited is None:
        raise ValueError(f"{handle!r} is not a handle, or has been synchronized already")
    return all(one.done() for one in awaited) if isinstance(awaited, list) else awaited.done()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call to finish, and return its result.

    Synchronize every handle, or its tensors are kept until `shutdown()`.

    ```python
    handle = hvd.allreduce_async(tensor, name="loss")
    do_other_work()
    mean = hvd.synchronize(handle)
    ```

    Args:
        handle: What an `_async` call has returned.

    Returns:
        The result of the call, or `None` if the handle has been synchronized already.

    Raises:
        CollectiveError: The operation has failed.
    """
    session = _session.current
    result: Any = session.results.get(handle)
    awaited = session.works.get(handle)
    if awaited is None:
        return None
    try:
        if isinstance(awaited, list):
            wait_for_all(awaited)
        else:
            awaited.wait()
    except _core.CollectiveError:
        # Ctrl-C does not come here: the operation is then still in flight, and its handle valid.
        _forget(handle)
        raise
    _forget(handle)
    return result() if isinstance(awaited, list) else result


def wait_for_all(works: Sequence[_core.Work]) -> None:
    """Wait for every operation, and only then raise the first error, so all names are free."""
    errors = []
    for work in works:
        try:
            work.wait()
        except _core.CollectiveError as error:
            errors.append(error)
    if errors:
        raise errors.pop(0)


def track(work: _core.Work, result: object) -> int:
    """Return a new handle for an operation whose result object exists already."""
    handle, session = next(_numbers), _session.current
    session.results[handle], session.works[handle] = result, work
    return handle


def track_all(works: Sequence[_core.Work], make_result: Callable[[], object]) -> int:
    """Return a new handle for operations whose result can be made only once they have finished."""
    handle, session = next(_numbers), _session.current
    session.results[handle], session.works[handle] = make_result, list(works)
    return handle


def _forget(handle: int) -> None:
    session = _session.current
    session.works.pop(handle, None)
    session.results.pop(handle, None)
