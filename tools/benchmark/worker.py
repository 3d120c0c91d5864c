"""One rank of one library's run. Writes each row's samples to a JSON file.

This and what it imports also run under Python 3.9, which Horovod's environment has.
"""

import argparse
import importlib
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmark.libraries import Floor, Gloo, HorovodLike, Library
from benchmark.models import make_workload, step_timer
from benchmark.rows import ROWS, Collective, Training
from benchmark.sampling import sample_for

WARM_UP_SAMPLES = 3
TRAINING_BUDGETS = {"mlp": 6, "transformer": 30}  # as multiples of a collective's time budget


def slowest_rank(library: Library, seconds: float) -> float:
    times = torch.zeros(library.size, dtype=torch.float64)
    times[library.rank] = seconds
    library.sum_one(times, "times")
    return float(times.max())


def warm_samples(library: Library, budget: float, sample: Callable[[], float]) -> list[float]:
    """The samples of `budget` seconds, after a few that are dropped."""
    for _ in range(WARM_UP_SAMPLES):
        sample()
    return sample_for(budget, sample, partial(slowest_rank, library))


def pattern(count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.arange(61, dtype=dtype).repeat(count // 61 + 1)[:count]


def sum_of_patterns(count: int, ranks: int) -> torch.Tensor:
    return pattern(count).mul_(ranks).add_(sum(range(ranks)))


def sampler(
    library: Library, tensors: list[torch.Tensor], run: Callable[[], object]
) -> Callable[[], float]:
    patterns = [pattern(len(tensor), tensor.dtype) for tensor in tensors]
    gate = torch.zeros(1)

    def sample() -> float:
        # Buffers that are not rewritten stay in cache, which flatters shared memory.
        for place, tensor in enumerate(tensors):
            torch.add(patterns[place], library.rank, out=tensor)
        library.sum_one(gate, "gate")
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    return sample


def allreduce_sampler(
    row: Collective, library: Library
) -> tuple[Callable[[], float], list[torch.Tensor]]:
    tensors = [torch.empty(size, dtype=getattr(torch, row.dtype)) for size in row.sizes]
    run = partial(library.sum_many, tensors)
    if len(tensors) == 1:
        run = partial(library.sum_one, tensors[0], "data")
    return sampler(library, tensors, run), tensors


def time_allreduce(row: Collective, library: Library, budget: float) -> list[float]:
    sample, tensors = allreduce_sampler(row, library)
    samples = warm_samples(library, budget, sample)
    for tensor in tensors:
        if not torch.equal(tensor, sum_of_patterns(len(tensor), library.size).to(tensor.dtype)):
            raise SystemExit(f"{row.title}: the sum is wrong on rank {library.rank}")
    return samples


def time_other_call(row: Collective, library: Library, budget: float) -> list[float]:
    """For Roundel alone. Unlike MPI's, its time includes making the result and dropping it."""
    hvd = importlib.import_module("roundel.torch")
    ranks, share = range(library.size), row.sizes[0] // library.size
    count, own = share * library.size, slice(library.rank * share, (library.rank + 1) * share)
    tensor = torch.empty(share if row.call == "allgather" else count)
    run, expected = {
        "broadcast": (partial(hvd.broadcast_, tensor, 0), [pattern(count)]),
        "allgather": (partial(hvd.allgather, tensor), [pattern(share) + rank for rank in ranks]),
        "alltoall": (partial(hvd.alltoall, tensor), [pattern(count)[own] + r for r in ranks]),
        "reducescatter": (
            partial(hvd.reducescatter, tensor, op=hvd.Sum),
            [sum_of_patterns(count, library.size)[own]],
        ),
    }[row.call]
    samples = warm_samples(library, budget, sampler(library, [tensor], run))
    if not torch.equal(run(), torch.cat(expected)):
        raise SystemExit(f"{row.title}: the result is wrong on rank {library.rank}")
    return samples


def measure_efficiency(row: Training, library: Library, budget: float) -> list[float]:
    alone = step_timer(*make_workload(row.model), library.rank)
    model, optimizer, shape = make_workload(row.model)
    together = step_timer(
        *library.distribute(model, optimizer, row.is_sharded), shape, library.rank
    )

    def time_block(step: Callable[[], float]) -> float:
        return slowest_rank(library, sum(step() for _ in range(row.steps_per_block)))

    def sample() -> float:
        """Alternating blocks see the same noise."""
        return time_block(alone) / time_block(together)

    samples = warm_samples(library, TRAINING_BUDGETS[row.model] * budget, sample)
    checksum = float(sum(param.detach().double().abs().sum() for param in model.parameters()))
    if not isinstance(library, Floor) and slowest_rank(library, checksum) != checksum:
        raise SystemExit(f"{row.title}: the weights differ between ranks")
    return samples


def _start(library: str, scratch: Path) -> Library:
    if library == "gloo":
        return Gloo(scratch)
    return Floor(scratch) if library == "floor" else HorovodLike(library)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("library", choices=["roundel", "horovod", "gloo", "floor"])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("seconds", type=float)
    parser.add_argument("rows", nargs="+")
    args = parser.parse_args()

    torch.set_num_threads(1)
    library = _start(args.library, args.scratch)
    samples = {}
    for key in args.rows:
        row = ROWS[key]
        if isinstance(row, Training):
            samples[key] = measure_efficiency(row, library, args.seconds)
        elif row.call == "allreduce":
            samples[key] = time_allreduce(row, library, args.seconds)
        else:
            samples[key] = time_other_call(row, library, args.seconds)
    (args.scratch / f"{library.rank}.json").write_text(json.dumps(samples))


if __name__ == "__main__":
    main()
