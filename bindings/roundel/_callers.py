"""Where in the user's program a thread is. The runtime asks once a wait has become long."""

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
_ABOUT_SHARES = re.compile(r"rank|world|\.size\(\)", re.IGNORECASE)
_LOOPS = ast.For, ast.While
_LONGEST_CONDITION = 80


def is_helper() -> bool:
    """Whether this is one of the threads on which PyTorch runs backward() for a GPU."""
    torch = sys.modules.get("torch")
    is_in_backward = hasattr(torch, "_C") and torch._C._current_graph_task_id() != -1  # type: ignore[union-attr]
    return is_in_backward and isinstance(threading.current_thread(), threading._DummyThread)


def locate() -> tuple[str, str]:
    """The line, and the condition on the rank that it or one of its callers is under, if any."""
    places = _places_from(sys._getframe())
    if is_helper():
        places += _places_from(sys._current_frames().get(threading.main_thread().ident or 0))
    # A program that has been installed as a package looks like a library.
    own = [place for place in places if "-packages" + os.sep not in place[0]] or [
        place for place in places if f"{os.sep}torch{os.sep}" not in place[0]
    ]
    if not own:
        return "", ""
    return _shown(*own[0]), next(filter(None, (_guard_of(*place) for place in own)), "")


def loops_divide_by_rank() -> bool:
    """Whether the program's innermost loop around this call has a slice or share for each rank."""
    for path, line in _places_from(sys._getframe()):
        if "-packages" + os.sep in path:
            continue
        loops = [one for one in _statements_around(path, line) if isinstance(one, _LOOPS)]
        if loops:
            parts = [one for one in ast.walk(loops[-1]) if _may_divide(one)]
            return any(_ABOUT_SHARES.search(ast.unparse(part)) for part in parts)
    return False


def _may_divide(node: ast.AST) -> bool:
    is_division = isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod)
    return is_division or isinstance(node, ast.Subscript)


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
    for node in _statements_around(path, line):
        if not isinstance(node, ast.If):
            continue
        condition = ast.unparse(node.test)
        if _ABOUT_RANK.search(condition) and line >= node.body[0].lineno:
            branch = "the else of " if line > (node.body[-1].end_lineno or 0) else ""
            guard = f"{branch}`if {condition[:_LONGEST_CONDITION]}` ({_shown(path, node.lineno)})"
    return guard


def _statements_around(path: str, line: int) -> list[ast.stmt]:
    """Outer ones first."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, RecursionError):  # it has been edited since
        return []
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    return [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
