"""Keeps torch.compile out of Roundel, where it would find nothing to gain and much to warn of."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._compile import _disable_dynamo

P = ParamSpec("P")
R = TypeVar("R")

# Whether a compiled function is running, even past a break in its graph. Old releases cannot tell.
_is_watched = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """torch.compiler.disable, with its slow import put off until the first call."""
    return _disable_dynamo(function)


def not_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """For programs that may have no optimizer, and so have not made that import already."""
    disabled = never_compiled(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _is_watched is None:
            is_compiled = "torch._dynamo" in sys.modules
        else:
            is_compiled = torch.compiler.is_compiling() or _is_watched()
        return (disabled if is_compiled else function)(*args, **kwargs)

    return call
