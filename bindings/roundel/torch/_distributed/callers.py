"""Inspects the Python stack to find out who has called the back end."""

import sys
import traceback

from roundel._compat.torch import COMPILER_WRAPPERS, current_node

_WRAPPER_MODULES = "roundel.", *COMPILER_WRAPPERS
_STOCK_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"


def calling_module(*skipped: str) -> str | None:
    """The innermost module on the stack that is neither Roundel nor one of those."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return next((one for one in modules if not one.startswith((*_WRAPPER_MODULES, *skipped))), None)


def is_ddps_own_hook() -> bool:
    """Whether the caller is one of DDP's own hooks, which wait for the future as backward ends.

    Their futures are completed then, by the waiting thread itself, which is quickest. Any other
    caller may wait at once, and would hang. Both make the same calls, so only the stack tells them
    apart: below DDP's hook there is autograd, or on a GPU's thread no Python at all. In doubt the
    answer is no, which costs only time.
    """
    is_autograd = calling_module(_STOCK_HOOKS) in (None, "torch.autograd", "torch.autograd.graph")
    return is_autograd and current_node() is not None
