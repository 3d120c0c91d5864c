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

# The status of the last sys.exit(), and the outermost frame with its instruction at that time. Like
# the hooks here, it belongs to the process, so shutdown() leaves it.
_last_exit: tuple[object, FrameType, int] | None = None


@functools.cache
def watch() -> None:
    """Install the hooks that notice a failure of the main thread. init() calls it.

    Python waits for the program's threads before it runs `atexit`, which may take for ever, and any
    library may replace `sys.excepthook`. So we use the exit hook of `threading`, which runs before
    that wait and does not depend on `sys.excepthook`.
    """
    with contextlib.suppress(RuntimeError):  # the main thread has ended already
        # These modules wait for their workers in the same hook. The last to register runs first, so
        # they must be imported before we register.
        import concurrent.futures.process
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_on_end_of_main_thread)  # type: ignore[attr-defined]
        sys.exit = _note_exits(sys.exit)


def report(error: BaseException, status: int = 1) -> None:
    """Tell the job that this rank has failed. Unless it is alone, it then has two seconds left."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    lines = traceback.format_exception_only(error)
    # The lines of a SyntaxError begin with the offending source.
    text = "".join(lines[-1:] if isinstance(error, SyntaxError) else lines).strip()
    text = text.removeprefix("roundel._core.").encode(errors="replace").decode()
    _core.report_fatal_error(text, status % 256 or 1)


def _note_exits(exit_now: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Wrap sys.exit() to note its status, which Python hides until all threads have ended."""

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
