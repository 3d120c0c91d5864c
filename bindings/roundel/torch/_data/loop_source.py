"""What the source of the program's training loop says about sharding."""

import ast
import re

from roundel import _callers

_ABOUT_SHARES = re.compile(r"rank|world|chunk|shard|\.size\(\)", re.IGNORECASE)


def loop_divides_by_rank() -> bool:
    """Whether the innermost loop around this call, or a function that it names, takes a share."""
    for path, line in _callers.program_lines():
        around = _callers.statements_around(path, line)
        if loops := [one for one in around if isinstance(one, ast.For | ast.While)]:
            code = [loops[-1], *_functions_named_in(loops[-1], _callers.tree_of(path))]
            parts = (node for one in code for node in ast.walk(one) if _may_divide(node))
            return any(_ABOUT_SHARES.search(ast.unparse(part)) for part in parts)
    return False


def _functions_named_in(loop: ast.AST, module: ast.AST) -> list[ast.AST]:
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(loop)}
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    return [function for function in functions if function.name in names]


def _may_divide(node: ast.AST) -> bool:
    is_division = isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod)
    return is_division or isinstance(node, ast.Subscript)
