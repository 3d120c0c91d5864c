"""The default process group that prepare() creates, until the program creates its own.

Libraries such as TorchMetrics synchronise only if torch.distributed is initialised. Otherwise they
would report one rank's share as if it were the whole.
"""

import functools
import sys
from typing import Any

from torch import distributed

from roundel import _session
from roundel._compat.torch import before_init_process_group
from roundel.torch._distributed.rendezvous import ensure_default_group

# PyTorch's default group belongs to the process, so this does too.
_ours: list[Any] = []


def provide_default_group() -> None:
    """Create the default process group if there is none. It is collective."""
    if not distributed.is_available() or distributed.is_initialized():
        return
    _listen()
    # PyTorch's own hook would tag each line with the rank, which our launcher does already.
    report_exception = sys.excepthook
    ensure_default_group()
    sys.excepthook = report_exception
    _ours[:] = [distributed.group.WORLD]
    _session.current.on_shutdown.callback(_give_way)


def is_implicit(group: object) -> bool:
    return bool(_ours) and _ours[0] is (group or distributed.group.WORLD)


def adapt_torchmetrics() -> None:
    if _ours and "torchmetrics" in sys.modules:
        from roundel.torch._torchmetrics import adapt

        adapt(is_implicit)


@functools.cache
def _listen() -> None:
    before_init_process_group(_give_way)


def _give_way() -> None:
    if _ours and _ours.pop() is distributed.group.WORLD:
        distributed.destroy_process_group()
