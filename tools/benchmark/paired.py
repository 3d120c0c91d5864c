"""Runs a module that times two things in turns, in one job, and sums up its ratios."""

import json
import os
import statistics
import subprocess
import sys

import numpy as np


def compare_in_pairs(
    module: str, ranks: int, pairs: int, *arguments: str, variables: dict[str, str] | None = None
) -> dict[str, tuple[float, float]]:
    """For each title that the module prints, the median ratio and its standard error."""
    rank = [sys.executable, "-m", f"benchmark.{module}", str(pairs), *arguments]
    output = subprocess.check_output(
        ["mpirun", "-np", str(ranks), *rank],
        stdin=subprocess.DEVNULL,
        env=os.environ | (variables or {}),
    )
    return {
        title: (statistics.median(ratios), _error_of_median(ratios))
        for title, ratios in json.loads(output).items()
    }


def _error_of_median(samples: list[float]) -> float:
    resampled = np.random.default_rng(0).choice(samples, (1000, len(samples)))
    return float(np.median(resampled, axis=1).std())
