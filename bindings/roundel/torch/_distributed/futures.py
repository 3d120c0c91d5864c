"""Completes the futures of calls on CPU tensors, on a thread of their own, as Gloo does.

The thread starts with the first such future. Their callbacks run on it.
"""

import atexit
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.futures import Future

from roundel import _core
from roundel._compat.torch import around_future_wait, current_node, queue_callback

T = TypeVar("T")


@dataclass(eq=False)
class _Pending:
    """A future that waits for some operations."""

    operations: Sequence[_core.Work]
    deadline: float
    is_from_hook: bool
    trigger: Future[None] = field(default_factory=Future)
    has_run_callbacks: threading.Event = field(default_factory=threading.Event)


# These belong to the process, as the thread does. An operation ends at shutdown() at the latest.
pending: dict[_Pending, None] = {}  # oldest first
_changed = threading.Condition()
_alarm = _core.Alarm()  # it is replaced each time that it has rung
_is_exiting = False


def future_of(
    operations: Sequence[_core.Work], timeout: float | None, result: Callable[[], T]
) -> Future[T]:
    """A future that calls `result` once the operations have ended, or the time has passed."""
    _thread()
    entry = _Pending(
        operations, time.monotonic() + (timeout or math.inf), current_node() is not None
    )
    # An error reaches C++ only if a callback raises it. To C++, set_exception() sets a value.
    future = entry.trigger.then(lambda _: result())
    with _changed:
        pending[entry] = None
        _wake_thread()
    if entry.is_from_hook:
        queue_callback(_finish_hooks)  # or DDP would wait where the watchdog cannot see it
    return future


def is_in_callback() -> bool:
    return threading.current_thread().name == "roundel futures"


def keep_hooks_in_order() -> None:
    """In a backward pass, wait for the futures of earlier hooks before the next collective.

    Their callbacks may call collectives too, as PowerSGD's do, and all ranks need one order.
    """
    if current_node() is not None and not is_in_callback():
        _finish_hooks()


def _finish_hooks() -> None:
    for entry in [one for one in [*pending] if one.is_from_hook]:
        for operation in entry.operations:
            _core.wait_for_any([operation], entry.deadline - time.monotonic())
        entry.has_run_callbacks.wait()


@functools.cache
def _thread() -> None:
    thread = threading.Thread(target=_serve, name="roundel futures", daemon=True)
    thread.start()
    around_future_wait(_in_sight_of_watchdog)

    @atexit.register
    def stop() -> None:
        global _is_exiting
        with _changed:
            _is_exiting = True
            _wake_thread()
        thread.join()


def _wake_thread() -> None:
    global _alarm
    _alarm.ring()
    _alarm = _core.Alarm()
    _changed.notify()


def _serve() -> None:
    while True:
        with _changed:
            _changed.wait_for(lambda: pending or _is_exiting)
            if _is_exiting:
                return
        _complete_some()
        _core.retire_this_thread()  # a callback may have submitted, and the thread no longer will


def _complete_some() -> None:
    with _changed:
        entries, alarm = [*pending], _alarm
    now = time.monotonic()
    unfinished = {one: [op for op in one.operations if not op.done()] for one in entries}
    due = [
        one
        for one in entries
        if not one.trigger.done() and (not unfinished[one] or one.deadline <= now)
    ]
    waiting = [one for one in entries if unfinished[one] and not one.trigger.done()]
    if waiting and not due:
        seconds = min(one.deadline for one in waiting) - now
        _core.wait_for_any([unfinished[one][0] for one in waiting], seconds, alarm, False)
    for entry in due:
        if not entry.trigger.done():  # a callback may have waited for it
            entry.trigger.set_result(None)
            del pending[entry]
            entry.has_run_callbacks.set()


def _in_sight_of_watchdog(wait: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap Future.wait(), so that a program which waits for our futures counts as blocked."""

    @functools.wraps(wait)
    def wait_visibly(future: Any) -> Any:
        if pending and not future.done() and not _core.is_forked_child():
            alarm = _core.Alarm()
            future.add_done_callback(lambda _: alarm.ring())
            while not future.done() and (
                entries := [one for one in [*pending] if not one.trigger.done()]
            ):
                if is_in_callback():
                    _complete_some()
                elif operations := [
                    op for one in entries for op in one.operations if not op.done()
                ]:
                    _core.wait_for_any(operations, math.inf, alarm)
                else:
                    break
        return wait(future)

    return wait_visibly
