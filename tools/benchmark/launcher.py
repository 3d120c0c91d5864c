"""How long a job takes to start and end, under mpirun and under `roundel run`."""

import statistics
import subprocess
import sys
import time

JOB = sys.executable, "-c", "import roundel.numpy as hvd; hvd.init()"
LAUNCHERS = {
    "MPI": ("mpirun", "--bind-to", "none"),
    "Roundel": ("roundel", "run", "--mpi"),
    "Roundel without MPI": ("roundel", "run", "--no-mpi"),
}


def compare_with_mpirun(ranks: int, launches: int) -> dict[str, float]:
    """Median seconds for a job that only calls init(). They take turns, so they share the noise."""
    times: dict[str, list[float]] = {name: [] for name in LAUNCHERS}
    for _ in range(launches):
        for name, launcher in LAUNCHERS.items():
            command = [*launcher, "-np", str(ranks), *JOB]
            start = time.perf_counter()
            subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}
