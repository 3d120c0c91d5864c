"""Ends the job when an uncaught exception ends this rank's program."""

import contextlib
import functools
import sys
import threading
import traceback

from roundel import _core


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


def report(error: BaseException) -> None:
    """From here on the process has two seconds, unless it is the only rank."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    lines = traceback.format_exception_only(error)
    # Those of a SyntaxError begin with the offending source.
    text = "".join(lines[-1:] if isinstance(error, SyntaxError) else lines).strip()
    _core.report_fatal_error(text.removeprefix("roundel._core.").encode(errors="replace").decode())


def _on_end_of_main_thread() -> None:
    _core.retire_this_thread()
    error = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    # pytest and interactive shells also set these, for errors that they have caught.
    is_uncaught = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if is_uncaught and isinstance(error, Exception):
        report(error)
