"""Turns what the runtime has measured into a verdict and a page."""

import os
import sys
from pathlib import Path

from roundel import _core, _session

# `roundel run` makes the page itself, since it outlives a job that is killed.
_LAUNCHER_VARIABLE = "_ROUNDEL_LAUNCHER_MAKES_PAGE"


def begin() -> None:
    """Start to record for the report, if one is wanted. init() calls it."""
    page = os.fsdecode(_core.report_path())
    if not page:
        return
    if _core.placement().rank == 0 and _LAUNCHER_VARIABLE not in os.environ:
        _session.current.on_shutdown.callback(_publish, Path(page).absolute(), os.getpid())
    if "torch" in sys.modules:
        from roundel._report import torch_probe

        _session.current.on_shutdown.callback(torch_probe.Probe().remove)


def _publish(page: Path, process: int) -> None:
    if process == os.getpid():
        from roundel._report.publishing import publish

        publish(page)
