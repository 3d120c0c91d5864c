"""One rank of a job that times each workload with the default settings and with others.

Settings change only with init(), so short blocks take turns, with an init() each. Every other block
has the defaults, and a setting is compared with the two blocks beside it.
"""

import json
import os
import random
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch

import roundel.torch as hvd
from benchmark.libraries import HorovodLike
from benchmark.models import make_workload, step_timer
from benchmark.rows import ROWS, Collective, Training
from benchmark.sampling import sample_for
from benchmark.worker import allreduce_sampler, slowest_rank

TRANSFER = {"SHM_CHUNK_SIZE": ("64K", "256K", "512K", "1M"), "SHARED_MEMORY": ("0",)}
MANY_TENSORS = {"FUSION_THRESHOLD": ("0", "4M"), "CACHE_CAPACITY": ("0", "1024")}
TRAINING = {"BUCKET_SIZE": ("128K", "4M", "64M"), "CACHE_CAPACITY": ("0",)}
BLOCK_SECONDS = 0.01

Sample = Callable[[], float]


def _choices(row: Collective | Training) -> list[str]:
    """The settings that can matter to it."""
    others = TRAINING if isinstance(row, Training) else MANY_TENSORS if row.sizes[1:] else {}
    pairs = (TRANSFER | others).items()
    return [f"ROUNDEL_{name}={value}" for name, values in pairs for value in values]


def _workload(row: Collective | Training, library: HorovodLike) -> Callable[[], Sample]:
    """Return a function that begins a block. Blocks share tensors, so only settings differ."""
    if isinstance(row, Collective):
        sample = allreduce_sampler(row, library)[0]
        return lambda: sample
    model, first, shape = make_workload(row.model)

    def begin() -> Sample:
        # Buckets are laid out once for each optimizer.
        optimizer = type(first)(model.parameters(), first.defaults["lr"])
        optimizer.state = first.state
        library.distribute(model, optimizer)
        step = step_timer(model, optimizer, shape, library.rank)
        step()  # so that the second, which looks for loaders, is the block's untimed one
        return step

    return begin


def _time_block(library: HorovodLike, begin: Callable[[], Sample], setting: str = "") -> float:
    name, _, value = setting.partition("=")
    hvd.shutdown()
    if name:
        os.environ[name] = value
    hvd.init()
    if name:
        del os.environ[name]
    sample = begin()
    sample()  # which negotiates
    times = sample_for(BLOCK_SECONDS, sample, partial(slowest_rank, library), least=1)
    return slowest_rank(library, statistics.median(times))


def main(repetitions: int, keys: list[str]) -> None:
    torch.set_num_threads(1)
    os.environ["ROUNDEL_REPLICA_CHECK_STEPS"] = "0"  # or a block would be all early steps
    library = HorovodLike("roundel")
    ratios: dict[str, list[float]] = {}
    for key in keys:
        begin, settings = _workload(ROWS[key], library), _choices(ROWS[key])
        before = _time_block(library, begin)
        for turn in range(repetitions):
            for setting in random.Random(turn).sample(settings, len(settings)):
                other, after = _time_block(library, begin, setting), _time_block(library, begin)
                default = statistics.geometric_mean([before, after])
                ratios.setdefault(f"{key} {setting}", []).append(default / other)
                before = after
    if hvd.rank() == 0:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
