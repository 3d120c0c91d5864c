"""Tells when a backward pass ends. It uses the private calls that DDP and FSDP rest on too."""

import contextlib
from collections.abc import Callable
from typing import Protocol

from roundel._compat.torch import current_node, current_task, never_compiled, queue_callback
from roundel._core import CollectiveError


class PassListener(Protocol):
    # Autograd's numbers for the pass under way and those nested in it; empty between passes.
    tasks: set[int]

    def end_pass(self) -> None: ...

    def cut_pass_short(self) -> None: ...


def report_end_to(listener: PassListener) -> None:
    """Call it from a hook. One of the listener's methods is called before backward() is left."""
    task = current_task()
    if task not in listener.tasks:
        listener.tasks.add(task)
        queue_callback(_EndOfTask(listener))


class _EndOfTask:
    def __init__(self, listener: PassListener) -> None:
        self._listener = listener
        self._if_dropped: Callable[[], None] | None = listener.cut_pass_short

    @never_compiled
    def __call__(self) -> None:
        self._if_dropped = None
        listener = self._listener
        outer_node = current_node()
        if outer_node is None:
            listener.tasks.clear()
            listener.end_pass()
        else:  # a pass within a node of another, as reentrant checkpointing runs them
            outer_node.register_hook(lambda *_gradients: report_end_to(listener))

    def __del__(self) -> None:
        # On an exception autograd drops its callbacks uncalled, which is all the notice it gives.
        if self._if_dropped is not None:
            self._listener.tasks.clear()
            with contextlib.suppress(CollectiveError):  # the job is over, and every call says why
                self._if_dropped()
