"""One rank of the MLP's step time with the report or the timeline on, over that with neither.

Those change only with init(), and between two a shared machine drifts by more than they cost. So
each step is timed against a yardstick just before it. What the trace thread does now and then would
hit both alike, and is added as that thread's share of a CPU.
"""

import contextlib
import io
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.nn import functional

import roundel.torch as hvd
from benchmark.worker import make_workload

FILES = {"report": "report.html", "timeline": "timeline.json"}
WARM_UP_STEPS = 20
STEPS = 250


def _yardstick(weights: list[torch.Tensor], values: torch.Tensor, targets: torch.Tensor) -> None:
    """The step's arithmetic, by calls that the report does not see."""
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        values = functional.linear(values, weight, bias).relu()
    torch.autograd.grad(functional.cross_entropy(values, targets), weights)


def _seconds_of_trace_thread() -> float:
    threads = Path("/proc/self/task").iterdir()
    ours = [thread for thread in threads if (thread / "comm").read_text() == "roundel trace\n"]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in ours) / 1e9


def _time_block(feature: str, folder: str) -> float:
    """A step, in yardsticks."""
    for name, file in FILES.items():
        os.environ[f"ROUNDEL_{name.upper()}"] = f"{folder}/{file}" if name == feature else ""
    hvd.init()
    model, optimizer, shape = make_workload("mlp")
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), root_rank=0)
    weights = [param.detach().clone().requires_grad_() for param in model.parameters()]
    inputs, targets = torch.randn(shape), torch.randint(10, shape[:-1])
    ratios, in_steps, in_thread = [], 0.0, 0.0
    for step in range(-WARM_UP_STEPS, STEPS):
        if step == 0:
            ratios, in_steps, in_thread = [], 0.0, -_seconds_of_trace_thread()
        started = time.perf_counter()
        _yardstick(weights, inputs, targets)
        hvd.barrier()
        between = time.perf_counter()
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        seconds = time.perf_counter() - between
        ratios.append(seconds / (between - started))
        in_steps += seconds
    in_thread += _seconds_of_trace_thread()
    if bool(feature) != (in_thread > 0):
        raise RuntimeError(f"the trace thread ran for {in_thread} s with '{feature}' on")
    with contextlib.redirect_stderr(io.StringIO()):  # the verdict
        hvd.shutdown()
    return statistics.median(ratios) * (1 + in_thread / in_steps)


def main(rounds: int) -> None:
    torch.set_num_threads(1)
    ratios: dict[str, list[float]] = {feature: [] for feature in FILES}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(rounds):
            order = random.Random(turn).sample(["", *FILES], len(FILES) + 1)
            times = {feature: _time_block(feature, folder) for feature in order}
            for feature, samples in ratios.items():
                samples.append(times[feature] / times[""])
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
        print(json.dumps(ratios))


if __name__ == "__main__":
    main(int(sys.argv[1]))
