"""One rank of a job that times torch.distributed's calls on Roundel against a baseline call."""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import distributed

import roundel.torch as hvd
from benchmark.libraries import HorovodLike
from benchmark.rows import DISTRIBUTED_GATHER, DISTRIBUTED_SMALL
from benchmark.worker import pattern, sampler, slowest_rank, sum_of_patterns, warm_samples

BLOCK_SECONDS = 0.02
LARGE = 8_000_000  # floats, which are 32 MB


class Call(NamedTuple):
    sample: Callable[[], float]
    result: torch.Tensor
    expected: torch.Tensor


def _allreduce(
    library: HorovodLike, count: int, call: Callable[..., object], **options: object
) -> Call:
    tensor = torch.empty(count)
    sample = sampler(library, [tensor], partial(call, tensor, **options))
    return Call(sample, tensor, sum_of_patterns(count, library.size))


def _allgather(library: HorovodLike, count: int) -> Call:
    share = count // library.size
    own, result = torch.empty(share), torch.zeros(share * library.size)
    sample = sampler(library, [own], partial(distributed.all_gather_into_tensor, result, own))
    return Call(sample, result, torch.cat([pattern(share) + rank for rank in range(library.size)]))


def time_block(library: HorovodLike, call: Call) -> float:
    call.result.zero_()  # or an earlier block's result would pass the check
    seconds = statistics.median(warm_samples(library, BLOCK_SECONDS, call.sample))
    if not torch.equal(call.result, call.expected):
        raise SystemExit(f"torch.distributed: the result is wrong on rank {library.rank}")
    return slowest_rank(library, seconds)


def main(pairs: int) -> None:
    torch.set_num_threads(1)
    library = HorovodLike("roundel")
    distributed.init_process_group("roundel", "roundel://")
    comparisons = {
        DISTRIBUTED_SMALL: (
            _allreduce(library, 1, distributed.all_reduce),
            _allreduce(library, 1, hvd.allreduce_, name="data", op=hvd.Sum),
        ),
        DISTRIBUTED_GATHER: (
            _allgather(library, LARGE),
            _allreduce(library, LARGE, distributed.all_reduce),
        ),
    }
    ratios: dict[str, list[float]] = {}
    for title, calls in comparisons.items():
        for pair in range(pairs):
            order = (0, 1) if pair % 2 else (1, 0)
            times = {side: time_block(library, calls[side]) for side in order}
            ratios.setdefault(title, []).append(times[0] / times[1])
    if library.rank == 0:
        print(json.dumps(ratios))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
