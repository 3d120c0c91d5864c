"""Times contenders that take turns in one job."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

import roundel.torch as hvd
from gpu_check.programs.job import IS_REHEARSAL

REPEATS = 1 if IS_REHEARSAL else 5

Step = Callable[[], object]


def seconds_for(step: Step, steps: int) -> float:
    """The device is idle before and after, so two libraries never have work on it at once."""

    def settle() -> float:
        if hvd.device().type == "cuda":
            torch.cuda.synchronize()
        hvd.barrier()
        return time.perf_counter()

    start = settle()
    for _ in range(steps):
        step()
    return (settle() - start) / steps


def medians(contenders: Sequence[Step], steps: int) -> list[float]:
    """The seconds of each one's step. The first turn is left out."""
    count = 1 if IS_REHEARSAL else steps
    turns = [[seconds_for(step, count) for step in contenders] for _ in range(1 + REPEATS)]
    return [statistics.median(times) for times in zip(*turns[1:], strict=True)]
