"""Preemption: the ranks agree on the step at which a scheduler's warning has come."""

import atexit
import os
import signal
import threading
from array import array
from collections.abc import Iterable
from typing import Any

from roundel import _core
from roundel._maximum import start_max
from roundel._process_sets import global_process_set, id_of

_WARNINGS = signal.SIGUSR1, signal.SIGUSR2  # what schedulers send ahead of a time limit

_open: list["Preemption"] = []  # signal handlers belong to the process, so shutdown() leaves these


class Preemption:
    """Catches a scheduler's warning signal, so that all ranks can save and stop at the same step.

    Create it on the main thread, before any data loader starts its workers. It catches the signals
    until `close()`, or until the end of a `with` block.

    ```python
    preemption = hvd.Preemption()
    for batch in loader:
        train_on(batch)
        if preemption.requested():
            checkpoint.save()
            sys.exit()
    ```

    Args:
        signals: The signals to catch. The default is SIGUSR1, SIGUSR2 and SIGTERM.
    """

    def __init__(
        self, signals: Iterable[int] = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
    ) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ValueError(
                "only the main thread can catch signals, so create Preemption on the main thread"
            )
        self._has_heard = False
        self._previous = {number: signal.signal(number, self._hear) for number in set(signals)}
        _open.append(self)
        # Schedulers signal every process of a job, which would kill a loader's workers. A handler
        # does not survive exec, but a signal mask does. So this thread blocks the signals for its
        # children to inherit, and another thread receives them.
        self._closed = threading.Event()
        threading.Thread(target=self._take_signals, name="roundel signals", daemon=True).start()
        warnings = self._previous.keys() & _WARNINGS
        self._blocked = warnings - signal.pthread_sigmask(signal.SIG_BLOCK, warnings)

    def requested(self) -> bool:
        """Return whether any rank has received one of the signals.

        This is a small allreduce. Every rank must call it, and all get the same answer.
        """
        heard = array("b", [self._has_heard])
        start_max(heard, "Preemption", id_of(global_process_set)).wait()
        if heard[0]:
            _core.report_preemption()  # the launcher may have had no signal itself
        return bool(heard[0])

    def close(self) -> None:
        """Stop catching the signals, and restore their earlier handlers."""
        if self not in _open:
            return
        _open.remove(self)
        self._ignore_warnings()  # this drops one that no thread has taken yet
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._blocked)
        self._closed.set()
        self._hand_back(self._previous)

    def __enter__(self) -> "Preemption":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _hear(self, _number: int, _frame: Any) -> None:
        self._has_heard = True

    def _take_signals(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _WARNINGS)
        self._closed.wait()

    def _ignore_warnings(self) -> None:
        for number in self._previous.keys() & _WARNINGS:
            signal.signal(number, signal.SIG_IGN)

    def _hand_back(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            previous = self._previous[number]  # None if it was not set from Python
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


@atexit.register
def _outlast_late_warnings() -> None:
    # A rank may hear of a warning from the others and exit before its own arrives. Python takes its
    # handlers away as it ends, so the signal would kill the rank and fail the job.
    for preemption in _open:
        preemption._ignore_warnings()


def _let_child_be_terminated() -> None:
    for preemption in reversed(_open):
        preemption._hand_back(preemption._previous.keys() - _WARNINGS)
    _open.clear()


os.register_at_fork(after_in_child=_let_child_be_terminated)
