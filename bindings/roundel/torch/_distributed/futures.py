"""Completes the futures of calls on CPU tensors in the background, as Gloo does.

Each group has a thread for that while it has such futures, and their callbacks run on it.
"""

import atexit
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.futures import Future

from roundel import _core
from roundel._compat.torch import around_future_wait, current_node, queue_callback

T = TypeVar("T")

_GLANCE = 0.01  # the polling interval, in seconds, while a callback is running


@dataclass(eq=False)
class _Pending:
    """A future whose callbacks have not all run."""

    operations: Sequence[_core.Work]  # that it waits for: its own, and later those of a callback
    deadline: float
    is_from_hook: bool
    trigger: Future[None] = field(default_factory=Future)
    has_run_callbacks: threading.Event = field(default_factory=threading.Event)


# These belong to the process. An operation ends at shutdown() at the latest.
pending: dict[_Pending, None] = {}  # oldest first
_this_thread = threading.local()  # on a Completer's thread, `entry` is the future that it is at
_exit = _core.Alarm()


class Completer:
    """Completes futures in the order in which they were made, which is the same on all ranks."""

    def __init__(self) -> None:
        self._queue: deque[_Pending] = deque()
        self._lock = threading.Lock()

    def future_of(
        self, operations: Sequence[_core.Work], seconds: float | None, result: Callable[[], T]
    ) -> Future[T]:
        """A future that calls `result` once the operations have ended, or at a timeout or exit."""
        _install_hooks()
        deadline = time.monotonic() + (seconds or math.inf)
        entry = _Pending(operations, deadline, current_node() is not None)
        # An error reaches C++ only if a callback raises it. To C++, set_exception() sets a value.
        future = entry.trigger.then(lambda _: result())
        with self._lock:
            pending[entry] = None
            self._queue.append(entry)
            if len(self._queue) == 1:
                threading.Thread(target=self._serve, name="roundel futures", daemon=True).start()
        if entry.is_from_hook:
            queue_callback(_finish_hooks)  # or DDP would wait where the watchdog cannot see it
        return future

    def _serve(self) -> None:
        has_more = True
        while has_more:
            entry = _this_thread.entry = self._queue[0]
            for operation in entry.operations:
                _core.wait_for_any([operation], entry.deadline - time.monotonic(), _exit, False)
            entry.trigger.set_result(None)
            _core.retire_this_thread()  # a callback may have submitted
            with self._lock:
                del pending[self._queue.popleft()]
                has_more = bool(self._queue)
            entry.has_run_callbacks.set()


def can_complete_later() -> bool:
    """Whether a future can be left to a Completer's thread.

    Not inside a callback, which may wait for it on that same thread, nor while Python is exiting.
    """
    return not is_in_callback() and threading.main_thread().is_alive()


def note_operations(operations: Sequence[_core.Work]) -> None:
    """Call it for each new collective or message, which a callback may be about to wait for."""
    if is_in_callback():
        _this_thread.entry.operations = operations


def keep_hooks_in_order() -> None:
    """In a backward pass, wait for the futures of earlier hooks before the next collective.

    Their callbacks may call collectives too, as PowerSGD's do, and all ranks need one order.
    """
    if current_node() is not None and not is_in_callback():
        _finish_hooks()


def is_in_callback() -> bool:
    return hasattr(_this_thread, "entry")


def _finish_hooks() -> None:
    """Wait for the futures of DDP's communication hooks, where the watchdog can see the wait."""
    for entry in [one for one in [*pending] if one.is_from_hook]:
        while not entry.has_run_callbacks.is_set():
            if operations := _unfinished([entry]):
                _core.wait_for_any(operations, entry.deadline - time.monotonic())
            entry.has_run_callbacks.wait(_GLANCE)


def _unfinished(entries: Sequence[_Pending]) -> list[_core.Work]:
    return [one for entry in entries for one in entry.operations if not one.done()]


@functools.cache
def _install_hooks() -> None:
    around_future_wait(_in_sight_of_watchdog)

    @atexit.register
    def stop_threads() -> None:
        _exit.ring()
        for entry in [] if _core.is_forked_child() else [*pending]:
            entry.has_run_callbacks.wait()


def _in_sight_of_watchdog(wait: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap Future.wait(), so that a program which waits for our futures counts as blocked."""

    @functools.wraps(wait)
    def wait_visibly(future: Any) -> Any:
        if pending and not future.done() and not _core.is_forked_child():
            alarm, is_done = _core.Alarm(), threading.Event()
            future.add_done_callback(lambda _: alarm.ring())
            future.add_done_callback(lambda _: is_done.set())
            while pending and not future.done():
                if operations := _unfinished([*pending]):
                    _core.wait_for_any(operations, math.inf, alarm)
                else:
                    is_done.wait(_GLANCE)
        return wait(future)

    return wait_visibly
