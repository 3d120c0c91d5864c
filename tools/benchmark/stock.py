"""Runs one unchanged script in turns under torchrun, with Gloo, and under `roundel run`."""

import json
import os
import statistics
import subprocess
import sys

from benchmark.table import Figures

LAUNCHERS = {
    "Gloo": (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"),
    "Roundel": ("roundel", "run", "-np"),
}


def _times_under(library: str, ranks: int, seconds: float) -> dict[str, float]:
    python = [sys.executable] * (library == "Roundel")
    job = subprocess.run(
        [*LAUNCHERS[library], str(ranks), *python, "-m", "benchmark.stock_script", str(seconds)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if job.returncode != 0 or ("Roundel carries" in job.stderr) != (library == "Roundel"):
        sys.exit(f"the script failed on {library}:\n{job.stderr}")
    times: dict[str, float] = json.loads(job.stdout.partition("times: ")[2].splitlines()[0])
    return times


def compare_with_torchrun(ranks: int, seconds: float, repeats: int) -> Figures:
    """The median over the jobs of each workload's seconds."""
    turns = [
        {library: _times_under(library, ranks, seconds) for library in LAUNCHERS}
        for _ in range(repeats)
    ]
    return {
        library: {
            title: statistics.median(turn[library][title] for turn in turns) for title in times
        }
        for library, times in turns[0].items()
    }
