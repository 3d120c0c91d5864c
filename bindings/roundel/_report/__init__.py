"""Turns what the runtime has measured into a verdict and a page."""

import contextlib
import os
import sys
from pathlib import Path

from roundel import _core

# `roundel run` makes the page itself, since it outlives a job that is killed.
_LAUNCHER_VARIABLE = "_ROUNDEL_LAUNCHER_MAKES_PAGE"

_at_shutdown = contextlib.ExitStack()
finish = _at_shutdown.close


def begin() -> None:
    """Call it from init(), and finish() once the runtime has shut down."""
    page = os.fsdecode(_core.report_path())
    if not page:
        return
    if _core.placement().rank == 0 and _LAUNCHER_VARIABLE not in os.environ:
        _at_shutdown.callback(_publish, Path(page).absolute(), os.getpid())
    if "torch" in sys.modules:
        from roundel._report import torch_probe

        _at_shutdown.callback(torch_probe.Probe().remove)


def _publish(page: Path, process: int) -> None:
    if process == os.getpid():
        from roundel._report.publishing import publish

        publish(page)
