"""What a check's program learns from the job that it is in, and reports to it."""

import os
from pathlib import Path

from roundel import _core

IS_REHEARSAL = "GPU_CHECK_REHEARSAL" in os.environ
SCRATCH = Path(os.environ["JOB_SCRATCH"])  # a new folder, which all ranks share


def check_path(is_simulated: bool = True) -> None:
    """Fail unless GPU tensors have gone through NCCL, or through the host, as was asked.

    A program that the simulation cannot carry turns `is_simulated` off.
    """
    if IS_REHEARSAL and not is_simulated:
        result("rehearsed with CPU tensors")
        return
    wanted = os.environ["ROUNDEL_GPU_PATH"]
    assert _core.uses_nccl() == (wanted == "nccl"), f"no GPU tensor took the {wanted} path"


def result(text: str) -> None:
    """Add rank 0's line to the summary."""
    if os.environ["RANK"] == "0":
        print(f"result: {text}")
