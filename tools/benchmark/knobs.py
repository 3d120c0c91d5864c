"""One rank of each workload's time with the defaults, over that with each other setting.

Settings change only with init(), so short blocks take turns in a shuffled order, an init() each.
"""

import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

import roundel.torch as hvd
from benchmark.libraries import HorovodLike
from benchmark.rows import ROWS, Training
from benchmark.worker import make_workload, sample_for, slowest_rank, time_allreduce

CHOICES = {
    "ROUNDEL_SHM_CHUNK_SIZE": ("32K", "64K", "128K", "256K", "512K", "1M"),
    "ROUNDEL_FUSION_THRESHOLD": ("0", "1M", "16M"),
    "ROUNDEL_CACHE_CAPACITY": ("0", "1024", "131072"),
    "ROUNDEL_SHARED_MEMORY": ("0",),
}
TRAINING_CHOICES = {"ROUNDEL_BUCKET_SIZE": ("256K", "4M", "64M")}
BLOCK_SECONDS = 0.05

Block = Callable[[HorovodLike, float], list[float]]


def _training_block(row: Training) -> Block:
    """All blocks share one model, since where a new one lands in memory matters too."""
    model, first, shape = make_workload(row.model)
    inputs, targets = torch.randn(shape), torch.randint(10, shape[:-1]).flatten()

    def block(library: HorovodLike, budget: float) -> list[float]:
        optimizer = type(first)(model.parameters(), lr=first.defaults["lr"])  # type: ignore[call-arg]
        library.distribute(model, optimizer)

        def step() -> float:
            started = time.perf_counter()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets).backward()
            optimizer.step()
            return time.perf_counter() - started

        return sample_for(library, budget, step)

    return block


def _time_block(block: Block, setting: str) -> float:
    name, _, value = setting.partition("=")
    if name:
        os.environ[name] = value
    library = HorovodLike("roundel")
    os.environ.pop(name, None)
    seconds = slowest_rank(library, statistics.median(block(library, BLOCK_SECONDS)))
    hvd.shutdown()
    return seconds


def main(rounds: int, keys: list[str]) -> None:
    torch.set_num_threads(1)
    ratios: dict[str, list[float]] = {}
    for key in keys:
        row = ROWS[key]
        if isinstance(row, Training):
            block, choices = _training_block(row), CHOICES | TRAINING_CHOICES
        else:
            block, choices = partial(time_allreduce, row), CHOICES
        settings = [f"{name}={value}" for name, values in choices.items() for value in values]
        for turn in range(rounds):
            order = random.Random(turn).sample(["", *settings], len(settings) + 1)
            times = {setting: _time_block(block, setting) for setting in order}
            for setting in settings:
                ratios.setdefault(f"{key} {setting}", []).append(times[""] / times[setting])
    hvd.init()
    if hvd.rank() == 0:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
