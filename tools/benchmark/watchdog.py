"""One rank of an allreduce's time with the watchdog over that without, by size."""

import json
import os
import sys
import time

import numpy as np

import roundel.numpy as hvd

OFF = {
    "ROUNDEL_DEADLOCK_SECONDS": "0",
    "ROUNDEL_UNRESPONSIVE_SECONDS": "0",
    "ROUNDEL_STALL_CHECK_DISABLE": "1",
}
SIZES = {"4 B": 1, "4 MiB": 1 << 20}
BLOCK_SECONDS = 0.2  # two of its ticks


def _time_block(is_watched: bool, size: int, calls: int) -> float:
    """A block's whole time, since a median over calls would hide the ticks."""
    for name, value in OFF.items():
        os.environ[name] = "" if is_watched else value
    hvd.init()
    values = np.zeros(size, np.float32)
    for _ in range(10):
        hvd.allreduce_(values, name="data")
    started = time.perf_counter()
    for _ in range(calls):
        hvd.allreduce_(values, name="data")
    seconds = float(hvd.allreduce(np.array(time.perf_counter() - started), op=hvd.Max))
    hvd.shutdown()
    return seconds


def main(pairs: int) -> None:
    ratios: dict[str, list[float]] = {}
    for title, size in SIZES.items():
        calls = int(200 * BLOCK_SECONDS / _time_block(False, size, 200))
        for pair in range(pairs):
            order = (True, False) if pair % 2 else (False, True)
            times = {is_watched: _time_block(is_watched, size, calls) for is_watched in order}
            ratios.setdefault(title, []).append(times[True] / times[False])
    hvd.init()
    if hvd.rank() == 0:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main(int(sys.argv[1]))
