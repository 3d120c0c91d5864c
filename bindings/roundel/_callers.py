"""Finds the line of the user's program that a thread is at, for warnings and stall reports."""

import ast
import functools
import linecache
import os
import re
import sys
import sysconfig
import threading
import traceback
import warnings
from types import FrameType

_OURS = os.path.dirname(__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep, "<frozen "
_ABOUT_RANK = re.compile(
    r"rank|master|chief|is_main|main_process|is_root|(global|process)_zero|process_index",
    re.IGNORECASE,
)
_FRAMEWORKS = "torch", "tensorflow", "keras", "jax", "accelerate", "transformers", "lightning"
_LONGEST_CONDITION = 80


def is_helper() -> bool:
    """Whether this is one of the threads on which PyTorch runs backward() for a GPU."""
    has_torch = hasattr(sys.modules.get("torch"), "compiler")  # unless it is too old for Roundel
    if not has_torch or not isinstance(threading.current_thread(), threading._DummyThread):
        return False
    from roundel._compat.torch import current_task

    return current_task() != -1


def locate() -> tuple[str, str]:
    """Return the caller's `file:line`, and the `if` on the rank that it is inside, if any."""
    calls = _calls_from(sys._getframe())
    if is_helper() or not calls:  # the threads of XLA and TensorFlow run no Python
        calls += _calls_from(sys._current_frames().get(threading.main_thread().ident or 0))
    # A program that has been installed as a package looks like a library.
    own = [call for call in calls if not _is_library(call[0])] or [
        call for call in calls if not _is_in_framework(call[0])
    ]
    if not own:
        return "", ""
    return _shown(*own[0]), next(filter(None, (_guard_of(*call) for call in own)), "")


def program_lines() -> list[tuple[str, int]]:
    """The (path, line) of each call that led here, innermost first, leaving out libraries."""
    return [call for call in _calls_from(sys._getframe()) if not _is_library(call[0])]


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Give a warning that points at the user's own line, however many libraries lie between."""
    stack = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    own = {path for path, _ in program_lines()}
    level = next((level for level, path in enumerate(stack, 1) if path in own), 2)
    warnings.warn(message, category, stacklevel=level)


def _statements_around(path: str, line: int) -> list[ast.stmt]:
    """The statements that contain a line of a file, outermost first."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(path)))
    # The file may have been edited. Python 3.11 raises SystemError if two threads parse at once.
    except (SyntaxError, ValueError, RecursionError, SystemError):
        return []
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    return [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]


def _is_library(path: str) -> bool:
    return "-packages" + os.sep in path or _is_in_framework(path)


def _is_in_framework(path: str) -> bool:
    """Whether the file is part of a framework, even one outside site-packages."""
    packages = (getattr(sys.modules.get(name), "__path__", ()) for name in _FRAMEWORKS)
    return path.startswith(tuple(folder + os.sep for folders in packages for folder in folders))


def _calls_from(frame: FrameType | None) -> list[tuple[str, int]]:
    """The (path, line) of each frame, innermost first, outside Roundel and the standard library."""
    stack = traceback.walk_stack(frame) if frame else ()
    calls = [(caller.f_code.co_filename, line or 0) for caller, line in stack]
    return [
        (path, line)
        for path, line in calls
        if not path.startswith(_OURS) and ("-packages" in path or not path.startswith(_STANDARD))
    ]


def _shown(path: str, line: int) -> str:
    return f"{os.path.basename(path)}:{line}".encode(errors="replace").decode()


@functools.lru_cache(256)
def _guard_of(path: str, line: int) -> str:
    """Describe the innermost `if` on the rank that contains a line, or return "" if none does."""
    guard = ""
    for node in _statements_around(path, line):
        if not isinstance(node, ast.If):
            continue
        condition = ast.unparse(node.test)
        if _ABOUT_RANK.search(condition) and line >= node.body[0].lineno:
            branch = "the else of " if line > (node.body[-1].end_lineno or 0) else ""
            guard = f"{branch}`if {condition[:_LONGEST_CONDITION]}` ({_shown(path, node.lineno)})"
    return guard
