"""One rank of one library's run. Writes each row's samples to a JSON file.

This and what it imports also run under Python 3.9, which Horovod's environment has.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmark.libraries import Gloo, HorovodLike, Library
from benchmark.rows import ROWS, Allreduce, Training

LEAST_SAMPLES = 5


def slowest_rank(library: Library, seconds: float) -> float:
    times = torch.zeros(library.size, dtype=torch.float64)
    times[library.rank] = seconds
    library.sum_one(times, "times")
    return float(times.max())


def sample_for(library: Library, budget: float, sample: Callable[[], float]) -> list[float]:
    """Take as many samples as fit in `budget` seconds, and the same number on every rank."""
    sample()
    started = time.perf_counter()
    for _ in range(2):
        sample()
    each = slowest_rank(library, (time.perf_counter() - started) / 2)
    return [sample() for _ in range(max(LEAST_SAMPLES, int(budget / each)))]


def time_allreduce(library: Library, row: Allreduce, budget: float) -> list[float]:
    tensors = [torch.empty(size, dtype=getattr(torch, row.dtype)) for size in row.sizes]
    pairs = [(tensor, (torch.arange(len(tensor)) % 61).to(tensor.dtype)) for tensor in tensors]
    run = partial(library.sum_many, tensors)
    if len(tensors) == 1:
        run = partial(library.sum_one, tensors[0], "data")
    gate = torch.zeros(1)

    def sample() -> float:
        # Buffers that are not rewritten stay in cache, which flatters shared memory.
        for tensor, pattern in pairs:
            torch.add(pattern, library.rank, out=tensor)
        library.sum_one(gate, "gate")
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    samples = sample_for(library, budget, sample)
    for tensor, pattern in pairs:
        if not torch.equal(tensor, pattern * library.size + sum(range(library.size))):
            raise SystemExit(f"{row.title}: the sum is wrong on rank {library.rank}")
    return samples


def make_workload(key: str) -> tuple[nn.Module, torch.optim.Optimizer, tuple[int, ...]]:
    torch.manual_seed(0)
    model: nn.Module
    if key == "mlp":
        layers = nn.Linear(100, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        model = nn.Sequential(*layers)
        return model, torch.optim.SGD(model.parameters(), lr=1e-3), (128, 100)
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True) for _ in range(4))
    )
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5), (2, 64, 512)


def measure_efficiency(library: Library, key: str, row: Training, budget: float) -> list[float]:
    alone = make_workload(key)[:2]
    model, optimizer, shape = make_workload(key)
    together = library.distribute(model, optimizer)
    torch.manual_seed(library.rank)
    inputs = torch.randn(shape)
    targets = torch.randint(10, shape[:-1]).flatten()

    def time_block(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
        started = time.perf_counter()
        for _ in range(row.steps_per_block):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets).backward()
            optimizer.step()
        return slowest_rank(library, time.perf_counter() - started)

    # Alternating blocks see the same noise.
    samples = sample_for(library, 3 * budget, lambda: time_block(*alone) / time_block(*together))
    checksum = float(sum(param.detach().double().abs().sum() for param in model.parameters()))
    if slowest_rank(library, checksum) != checksum:
        raise SystemExit(f"{row.title}: the weights differ between ranks")
    return samples


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("library", choices=["roundel", "horovod", "gloo"])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("seconds", type=float)
    parser.add_argument("rows", nargs="+")
    args = parser.parse_args()

    torch.set_num_threads(1)
    library: Library = Gloo(args.scratch) if args.library == "gloo" else HorovodLike(args.library)
    samples = {}
    for key in args.rows:
        row = ROWS[key]
        if isinstance(row, Allreduce):
            samples[key] = time_allreduce(library, row, args.seconds)
        else:
            samples[key] = measure_efficiency(library, key, row, args.seconds)
    (args.scratch / f"{library.rank}.json").write_text(json.dumps(samples))


if __name__ == "__main__":
    main()
