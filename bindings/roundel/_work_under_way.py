"""Tells the launcher which of this rank's threads would lose work if the rank were ended now."""

import os
import signal
import sys
import threading

from roundel import _core

_main_has_ended = threading.Event()  # it belongs to the process, so shutdown() leaves it
note_end_of_main_thread = _main_has_ended.set


def answer_questions() -> None:
    """Start the thread that answers the supervisor, if this rank has one."""
    socket = _core.listen_for_questions()
    if socket >= 0:
        threading.Thread(target=_answer, args=[socket], name="roundel work", daemon=True).start()


def report() -> None:
    names = ", ".join(f"the thread {thread.name!r}" for thread in _working_threads())
    _core.report_work(names.encode(errors="replace").decode(), _main_has_ended.is_set())


def _answer(socket: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the program's
    while os.read(socket, 1):
        report()


def _working_threads() -> list[threading.Thread]:
    """The threads that Python would wait for at exit, less a pool's that are waiting for a task."""
    idle = {
        number
        for number, frame in sys._current_frames().items()
        if (frame.f_globals.get("__name__"), frame.f_code.co_name)
        == ("concurrent.futures.thread", "_worker")
    }
    main = threading.main_thread()
    return [
        one
        for one in threading.enumerate()
        if not one.daemon and one is not main and one.ident not in idle
    ]
