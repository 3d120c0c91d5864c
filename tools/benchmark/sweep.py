"""How busy `roundel sweep` keeps its workers, and `xargs -P` its own, by the trials' clocks."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

TRIALS = 200
# Its arguments are a time to sleep, a file for when it began and ended, and its number.
_TRIAL = 'began=$EPOCHREALTIME; sleep "$0"; echo $began $EPOCHREALTIME >> "$1"'


def compare_with_xargs(workers: int, seconds: float, repeats: int) -> dict[str, float]:
    """The median share of the command's whole life, start-up included, that is inside a trial."""
    shares: dict[str, list[float]] = {"Roundel": [], "xargs": []}
    for _ in range(repeats):
        for runner, samples in shares.items():
            with tempfile.TemporaryDirectory() as folder:
                samples.append(_busy_share(runner, workers, seconds, Path(folder)))
    return {runner: statistics.median(samples) for runner, samples in shares.items()}


def _busy_share(runner: str, workers: int, seconds: float, folder: Path) -> float:
    (folder / "trials").write_text("".join(f"{number}\n" for number in range(TRIALS)))
    queue = {
        "Roundel": ["roundel", "sweep", "--slots-per-host", str(workers), "--file", "trials"],
        "xargs": ["xargs", "-P", str(workers), "-n", "1", "-a", "trials"],
    }[runner]
    trial = ["env", "LC_ALL=C", "bash", "-c", _TRIAL, str(seconds), "times"]
    started = time.perf_counter()
    subprocess.run([*queue, *trial], cwd=folder, capture_output=True, check=True)
    life = time.perf_counter() - started
    spans = [line.split() for line in (folder / "times").read_text().splitlines()]
    if len(spans) != TRIALS:
        raise RuntimeError(f"{runner} ran {len(spans)} of {TRIALS} trials")
    return sum(float(end) - float(start) for start, end in spans) / (workers * life)
