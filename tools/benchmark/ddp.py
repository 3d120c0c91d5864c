"""One rank of DDP's step time on Gloo over that on Roundel's back end."""

import json
import os
import sys
from collections.abc import Callable

import torch
from torch import distributed, nn

import roundel.torch as hvd
from benchmark.models import make_workload, step_timer
from benchmark.rows import ROWS, Training


def _timer(key: str, steps: int, backend: str) -> tuple[Callable[[], float], nn.Module]:
    layers, optimizer, shape = make_workload(key)
    group = distributed.new_group(backend=backend)
    model = nn.parallel.DistributedDataParallel(
        layers, process_group=group, gradient_as_bucket_view=True
    )
    step = step_timer(model, optimizer, shape, hvd.rank())

    def time_block() -> float:
        return float(hvd.allreduce(torch.tensor(sum(step() for _ in range(steps))), op=hvd.Max))

    time_block()  # in which DDP lays out its buckets
    return time_block, layers


def main(pairs: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("roundel", "roundel://")
    ratios: dict[str, list[float]] = {}
    for key, row in ROWS.items():
        if not isinstance(row, Training) or row.is_sharded:
            continue
        (gloo, _), (ours, model) = (
            _timer(key, row.steps_per_block, backend) for backend in ("gloo", "roundel")
        )
        for pair in range(pairs):
            times = {timer: timer() for timer in ((gloo, ours) if pair % 2 else (ours, gloo))}
            ratios.setdefault(key, []).append(times[gloo] / times[ours])
        hvd.check_replicas(model)
    if hvd.rank() == 0:
        print(json.dumps(ratios))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
