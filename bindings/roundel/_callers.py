"""Where in the user's program a thread is, for warnings and for waits that have become long."""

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
_ABOUT_RANK = re.compile(r"rank|master|chief|is_main|is_root|global_zero", re.IGNORECASE)
_IN_FRAMEWORK = re.compile("/(torch|tensorflow|keras|jax)/")
_LONGEST_CONDITION = 80


def is_helper() -> bool:
    """Whether this is one of the threads on which PyTorch runs backward() for a GPU."""
    torch = sys.modules.get("torch")
    is_in_backward = hasattr(torch, "_C") and torch._C._current_graph_task_id() != -1  # type: ignore[union-attr]
    return is_in_backward and isinstance(threading.current_thread(), threading._DummyThread)


def locate() -> tuple[str, str]:
    """The line, and the condition on the rank that it or one of its callers is under, if any."""
    places = _places_from(sys._getframe())
    if is_helper() or not places:  # the threads of XLA and TensorFlow run no Python
        places += _places_from(sys._current_frames().get(threading.main_thread().ident or 0))
    # A program that has been installed as a package looks like a library.
    own = [place for place in places if not _is_library(place[0])] or [
        place for place in places if not _IN_FRAMEWORK.search(place[0])
    ]
    if not own:
        return "", ""
    return _shown(*own[0]), next(filter(None, (_guard_of(*place) for place in own)), "")


def program_places() -> list[tuple[str, int]]:
    """The calls that led here, innermost first, but for those of libraries."""
    return [place for place in _places_from(sys._getframe()) if not _is_library(place[0])]


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """At the program's own line, however many libraries lie between."""
    stack = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    own = {path for path, _ in program_places()}
    level = next((level for level, path in enumerate(stack, 1) if path in own), 2)
    warnings.warn(message, category, stacklevel=level)


def statements_around(path: str, line: int) -> list[ast.stmt]:
    """Outer ones first."""
    statements = (node for node in ast.walk(tree_of(path)) if isinstance(node, ast.stmt))
    return [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]


def tree_of(path: str) -> ast.AST:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, RecursionError):  # it has been edited since
        return ast.parse("")


def _is_library(path: str) -> bool:
    return "-packages" + os.sep in path


def _places_from(frame: FrameType | None) -> list[tuple[str, int]]:
    """Innermost first."""
    stack = traceback.walk_stack(frame) if frame else ()
    places = [(caller.f_code.co_filename, line or 0) for caller, line in stack]
    return [
        (path, line)
        for path, line in places
        if not path.startswith(_OURS) and ("-packages" in path or not path.startswith(_STANDARD))
    ]


def _shown(path: str, line: int) -> str:
    return f"{os.path.basename(path)}:{line}".encode(errors="replace").decode()


@functools.lru_cache(256)
def _guard_of(path: str, line: int) -> str:
    guard = ""
    for node in statements_around(path, line):
        if not isinstance(node, ast.If):
            continue
        condition = ast.unparse(node.test)
        if _ABOUT_RANK.search(condition) and line >= node.body[0].lineno:
            branch = "the else of " if line > (node.body[-1].end_lineno or 0) else ""
            guard = f"{branch}`if {condition[:_LONGEST_CONDITION]}` ({_shown(path, node.lineno)})"
    return guard
