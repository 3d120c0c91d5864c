"""Keeps torch.compile out of Roundel, where it would find nothing to gain and much to warn of."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._compile import _disable_dynamo

P = ParamSpec("P")
R = TypeVar("R")

_frames = torch._C._dynamo.eval_frame


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """torch.compiler.disable, without its slow import, and where PyTorch allows with no wrapper.

    A wrapper around each hook and call is a noticeable part of a small model's step.
    """
    if hasattr(_frames, "set_code_exec_strategy"):
        skip = _frames._FrameAction.SKIP  # for its own frame, and for all that it calls
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
        vars(function)["_torchdynamo_disable"] = True  # or a caller's graph would take it in
        return function
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
