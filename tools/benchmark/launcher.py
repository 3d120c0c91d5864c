"""What `roundel run` adds to the mpirun that it drives."""

import statistics
import subprocess
import time


def compare_with_mpirun(ranks: int, launches: int) -> dict[str, float]:
    """Median seconds for a job that does nothing. The two take turns, so they share the noise."""
    commands = {
        "Roundel": ["roundel", "run", "-np", str(ranks), "true"],
        "MPI": ["mpirun", "-np", str(ranks), "--bind-to", "none", "true"],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(launches):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}
