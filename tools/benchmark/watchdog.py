"""One rank of a job that times allreduces with and without the watchdog."""

import json
import os
import sys
import time
from functools import partial

import numpy as np

import roundel.numpy as hvd
from benchmark.sampling import sample_for

OFF = {
    "ROUNDEL_DEADLOCK_SECONDS": "0",
    "ROUNDEL_UNRESPONSIVE_SECONDS": "0",
    "ROUNDEL_STALL_CHECK_DISABLE": "1",
}
SIZES = {"4 B": 1, "4 MiB": 1 << 20}
BLOCK_SECONDS = 0.2  # two of its ticks


def _highest(number: float) -> float:
    return float(hvd.allreduce(np.array(number), name="highest", op=hvd.Max))


def _time_block(is_watched: bool, size: int) -> float:
    """The mean time of a call, since a median would hide the ticks."""
    for name, value in OFF.items():
        os.environ[name] = "" if is_watched else value
    hvd.init()
    call = partial(hvd.allreduce_, np.zeros(size, np.float32), name="data")
    for _ in range(10):
        call()
    started = time.perf_counter()
    calls = len(sample_for(BLOCK_SECONDS, call, _highest))
    seconds = _highest(time.perf_counter() - started) / calls
    hvd.shutdown()
    return seconds


def main(pairs: int) -> None:
    ratios: dict[str, list[float]] = {}
    for title, size in SIZES.items():
        for pair in range(pairs):
            order = (True, False) if pair % 2 else (False, True)
            times = {is_watched: _time_block(is_watched, size) for is_watched in order}
            ratios.setdefault(title, []).append(times[True] / times[False])
    hvd.init()
    if hvd.rank() == 0:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main(int(sys.argv[1]))
