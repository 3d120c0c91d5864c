"""Tells the launcher which threads and children would lose work if this rank were ended now."""

import _thread
import contextlib
import multiprocessing.connection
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
        # Not a `threading.Thread`, since some programs join all of those, and would hang.
        _thread.start_new_thread(_answer, (socket,))


def report() -> None:
    _core.report_work(describe(), _main_has_ended.is_set())


def describe() -> str:
    """Name the threads and child processes that are still working, or return "" if none is."""
    names = [f"the thread {one.name!r}" for one in _working_threads()]
    names += [f"the process {one.name!r}" for one in _working_children()]
    return ", ".join(names).encode(errors="replace").decode()


def _answer(socket: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # leave them to the program
    while os.read(socket, 1):
        report()


def _working_threads() -> list[threading.Thread]:
    """The threads that Python would wait for at exit, except for the idle workers of a pool."""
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
        if getattr(one, "pending_work_items", True)  # false for an idle process pool's thread
    ]


def _working_children() -> list[multiprocessing.process.BaseProcess]:
    """The child processes that Python would wait for, except for pool workers and managers.

    A busy pool shows up through its thread, and a manager has no work of its own to lose.
    """
    pools = (getattr(one, "processes", None) for one in threading.enumerate())
    pooled = {worker for pool in pools if isinstance(pool, dict) for worker in pool.copy()}
    found = []
    # active_children() would reap ended children, and so break another thread's Process.join().
    for child in vars(multiprocessing.process)["_children"].copy():
        with contextlib.suppress(ValueError):  # it has just been closed
            is_idle = child.daemon or child.pid in pooled or child.name.startswith("SyncManager")
            if not is_idle and not multiprocessing.connection.wait([child.sentinel], 0):
                found.append(child)
    return found
