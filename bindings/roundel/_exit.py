"""Ends the job when this rank's program has failed, whatever its other threads are doing."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from roundel import _core

_last_exit: tuple[object, FrameType, int] | None = None  # its status, and where the program was


@functools.cache
def watch() -> None:
    """Call it from init().

    Python joins the program's threads before it runs `atexit`, which may take for ever, and any
    library may replace `sys.excepthook`. This hook comes before the one and despite the other.
    """
    with contextlib.suppress(RuntimeError):  # the main thread has ended already
        # These join their workers from the same hook, and the last to register runs first.
        import concurrent.futures.process
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_on_end_of_main_thread)  # type: ignore[attr-defined]
        sys.exit = _note_exits(sys.exit)


def report(error: BaseException, status: int = 1) -> None:
    """From here on the process has two seconds, unless it is the only rank."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    lines = traceback.format_exception_only(error)
    # Those of a SyntaxError begin with the offending source.
    text = "".join(lines[-1:] if isinstance(error, SyntaxError) else lines).strip()
    text = text.removeprefix("roundel._core.").encode(errors="replace").decode()
    _core.report_fatal_error(text, status % 256 or 1)


def _note_exits(exit_now: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Python keeps the status to itself until all threads have ended."""

    @functools.wraps(exit_now)
    def note_and_exit(status: object = None, /) -> NoReturn:
        global _last_exit
        if threading.current_thread() is threading.main_thread():
            *_, (outermost, _) = traceback.walk_stack(sys._getframe())
            _last_exit = status, outermost, outermost.f_lasti
        exit_now(status)

    return note_and_exit


def _on_end_of_main_thread() -> None:
    _core.retire_this_thread()
    error = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    # pytest and interactive shells also set these, for errors that they have caught.
    is_uncaught = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    main = threading.main_thread()
    is_held_up = any(not one.daemon and one is not main for one in threading.enumerate())
    if is_uncaught and error is not None and (isinstance(error, Exception) or is_held_up):
        report(error)
    elif _last_exit is not None and is_held_up:
        status, outermost, instruction = _last_exit
        # A program that had caught the exit would have moved on.
        if status not in (None, 0) and outermost.f_lasti == instruction:
            report(SystemExit(status), status if isinstance(status, int) else 1)
