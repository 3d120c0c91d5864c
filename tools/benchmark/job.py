"""Starts a contender's ranks, and collects their samples."""

import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "bench"
LAUNCH_TIMEOUT = 1800
UNBOUND = "-bind-to", "none"


@dataclass(frozen=True)
class Contender:
    """One way to run one library. A library with several is credited with its best."""

    library: str
    program: list[str]
    rows: list[str]  # as the program's arguments
    launcher: tuple[str, ...] = ("mpirun", *UNBOUND)
    environment: dict[str, str] = field(default_factory=dict)
    across_ranks: Callable[[Iterable[float]], float] = max

    def run(self, ranks: int, seconds: float, timeout: float = LAUNCH_TIMEOUT) -> dict[str, float]:
        """Each row's median, by default on the slowest rank. Raises if the job fails."""
        with tempfile.TemporaryDirectory() as scratch:
            run_quietly(
                [
                    *self.launcher,
                    "-np",
                    str(ranks),
                    *self.program,
                    scratch,
                    str(seconds),
                    *self.rows,
                ],
                {"OMP_NUM_THREADS": "1", **self.environment},
                timeout,
            )
            by_rank = [json.loads(Path(scratch, f"{r}.json").read_text()) for r in range(ranks)]
        return {
            key: self.across_ranks(statistics.median(one[key]) for one in by_rank)
            for key in by_rank[0]
        }


def run_quietly(
    command: list[str], variables: dict[str, str] | None = None, timeout: float | None = None
) -> None:
    """What the command prints is kept for the CalledProcessError, if there is one."""
    subprocess.run(
        command,
        env=os.environ | (variables or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        check=True,
    )
