"""Ends the job when this rank's program has failed, whatever its other threads are doing."""

import contextlib
import functools
import gc
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from roundel import _core, _work_under_way

# The exit that is ending the program. Like the hooks here, it belongs to the process, so shutdown()
# leaves it.
_uncaught_exits: list[SystemExit] = []


@functools.cache
def watch() -> None:
    """Install the hooks that notice a failure of the main thread. init() calls it.

    Python waits for the program's threads before it runs `atexit`, which may take for ever, and any
    library may replace `sys.excepthook`. So we use the exit hook of `threading`, which runs before
    that wait and does not depend on `sys.excepthook`.
    """
    with contextlib.suppress(RuntimeError):  # the main thread has ended already
        _work_under_way.answer_questions()
        # These modules wait for their workers in the same hook. The last to register runs first, so
        # they must be imported before we register.
        import concurrent.futures.process
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_on_end_of_main_thread)  # type: ignore[attr-defined]
        _note_uncaught_exits()


def report(error: BaseException, status: int = 1) -> None:
    """Tell the job that this rank has failed. The rank is ended after the grace period."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    lines = traceback.format_exception_only(error)
    # The lines of a SyntaxError begin with the offending source.
    text = "".join(lines[-1:] if isinstance(error, SyntaxError) else lines).strip()
    text = text.removeprefix("roundel._core.").encode(errors="replace").decode()
    _work_under_way.report()
    _core.report_fatal_error(text, status % 256 or 1)


def _note_uncaught_exits() -> None:
    """Record an uncaught SystemExit, whose status Python hides until all threads have ended.

    Python calls no hook for it. But the interpreter reads its `code` attribute when no frame is
    left, so we replace that attribute by a property that notices such a read.
    """
    (attributes,) = gc.get_referents(vars(SystemExit))  # the dict behind the read-only view
    member = attributes["code"]

    def read_code(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            _uncaught_exits.append(error)
        return member.__get__(error)

    attributes["code"] = property(read_code, member.__set__, member.__delete__)
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    if sys.version_info < (3, 12):
        sys.exit = _with_exception_object(sys.exit)


def _with_exception_object(exit_now: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Wrap sys.exit() so that it always creates a SystemExit object, as from Python 3.12 on."""

    @functools.wraps(exit_now)
    def exit_with_object(status: object = None, /) -> NoReturn:
        try:
            exit_now(status)
        except SystemExit:
            raise

    return exit_with_object


def _on_end_of_main_thread() -> None:
    _core.retire_this_thread()
    _work_under_way.note_end_of_main_thread()
    error = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    # pytest and interactive shells also set these, for errors that they have caught.
    is_uncaught = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    if is_uncaught and error is not None and (isinstance(error, Exception) or _is_held_up()):
        _fail(error, 1)
    elif _uncaught_exits and _is_held_up():
        status = _uncaught_exits[0].code
        if status not in (None, 0):
            _fail(_uncaught_exits[0], status if isinstance(status, int) else 1)


def _fail(error: BaseException, status: int) -> None:
    """Report the failure. A job of one rank blocks nobody, so it waits for its work instead."""
    if os.environ.get("WORLD_SIZE") != "1" or "_ROUNDEL_SUPERVISOR" not in os.environ:
        report(error, status)
    elif work := _work_under_way.describe():
        print(
            f"roundel: the program has failed, but Python cannot exit until {work} has finished",
            file=sys.stderr,
        )


def _is_held_up() -> bool:
    """Whether there is a thread or a child process that Python will wait for."""
    main = threading.main_thread()
    return any(not one.daemon and one is not main for one in threading.enumerate()) or any(
        not child.daemon for child in multiprocessing.active_children()
    )
