"""One rank of a job that times the MLP's step with the report, the timeline, and neither.

Those change only with init(), so short blocks take turns with an init() each. They share one model,
since where a new one lands in memory matters more than what is measured. A block's median misses
what the trace thread does now and then, so that thread's share of a CPU in a long block is added.
"""

import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

import torch

import roundel.torch as hvd
from benchmark.models import make_workload, step_timer

FILES = {"report": "report.html", "timeline": "timeline.json"}
WARM_UP_STEPS = 20
STEPS = 40
BLOCKS_IN_A_REPETITION = 6


class Job:
    """The MLP's training loop, which can restart Roundel with a feature on or off."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        hvd.init()
        model, optimizer, shape = make_workload("mlp")
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), root_rank=0)
        self._step = step_timer(model, optimizer, shape, hvd.rank())

    def restart_with(self, feature: str) -> None:
        hvd.shutdown()
        for name, file in FILES.items():
            path = f"{self._folder}/{file}" if name == feature else ""
            os.environ[f"ROUNDEL_{name.upper()}"] = path
        hvd.init()
        self.time_steps(WARM_UP_STEPS)
        if bool(feature) != (_seconds_of_trace_thread() > 0):
            raise RuntimeError(f"the trace thread should run only when asked for, as '{feature}'")

    def time_steps(self, count: int) -> list[float]:
        return [self._step() for _ in range(count)]


def _seconds_of_trace_thread() -> float:
    threads = Path("/proc/self/task").iterdir()
    ours = [thread for thread in threads if (thread / "comm").read_text() == "roundel trace\n"]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in ours) / 1e9


def _share_of_trace_thread(job: Job, feature: str, steps: int) -> float:
    job.restart_with(feature)
    before = _seconds_of_trace_thread()
    seconds = sum(job.time_steps(steps))
    return (_seconds_of_trace_thread() - before) / seconds


def main(repetitions: int) -> None:
    torch.set_num_threads(1)
    os.environ["_ROUNDEL_LAUNCHER_MAKES_PAGE"] = "1"  # so that no block ends with a verdict
    turns = repetitions * BLOCKS_IN_A_REPETITION
    ratios: dict[str, list[float]] = {feature: [] for feature in FILES}
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder)
        shares = {name: _share_of_trace_thread(job, name, turns * STEPS) for name in FILES}
        for turn in range(turns):
            times = {}
            for feature in random.Random(turn).sample(["", *FILES], len(FILES) + 1):
                job.restart_with(feature)
                times[feature] = statistics.median(job.time_steps(STEPS))
            for feature, samples in ratios.items():
                samples.append(times[feature] / times[""] + shares[feature])
        rank = hvd.rank()
        hvd.shutdown()
    if rank == 0:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main(int(sys.argv[1]))
