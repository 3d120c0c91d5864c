"""An allreduce between two network namespaces, over a link that the kernel holds to a rate."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import roundel.numpy as hvd

BITS_PER_SECOND = 10**9
BYTES = 64 << 20


class LinkUse(NamedTuple):
    share: float  # of the link's rate that the tensor's own bytes take, in each direction
    traffic: float  # what a host sends, headers and all, over the tensor's size


def why_absent() -> str:
    probe = subprocess.run(["unshare", "--net", "--mount", "tc", "-V"], capture_output=True)
    return "it needs iproute2, and the right to make namespaces" if probe.returncode else ""


def measure_link(calls: int) -> dict[int, LinkUse]:
    """Return how well an allreduce uses the link, by the number of ranks on each host."""
    from support import launch
    from support.network import network

    uses = {}
    with tempfile.TemporaryDirectory() as folder, network(folder, 2) as hosts:
        hosts.limit_rate(BITS_PER_SECOND)
        environment = hosts.environment(PYTHONPATH=os.environ["PYTHONPATH"])
        for ranks in 1, 2:
            job = launch.ROUNDEL, "run", "-H", f"host0:{ranks},host1:{ranks}"
            rank = sys.executable, "-m", "benchmark.network", calls, f"{folder}/figures"
            launch.succeed(hosts.on("host0", *job, *rank), environment)
            seconds, sent = json.loads(Path(folder, "figures").read_text())
            uses[ranks] = LinkUse(8 * BYTES / seconds / BITS_PER_SECOND, sent / BYTES)
    return uses


def _bytes_sent() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "net0:")


def _run_rank(calls: int, figures: Path) -> None:
    hvd.init()
    pattern = (np.arange(BYTES // 4) % 61).astype(np.float32)
    samples = []
    for _ in range(calls + 1):
        values = pattern + hvd.rank()
        hvd.barrier()
        started, before = time.perf_counter(), _bytes_sent()
        hvd.allreduce_(values, name="data", op=hvd.Sum)
        seconds = time.perf_counter() - started
        hvd.barrier()
        samples.append(hvd.allreduce(np.array([seconds, _bytes_sent() - before]), op=hvd.Max))
        if not np.array_equal(values, pattern * hvd.size() + sum(range(hvd.size()))):
            raise SystemExit(f"the sum is wrong on rank {hvd.rank()}")
    if hvd.rank() == 0:  # the first call also connects
        figures.write_text(json.dumps(list(map(statistics.median, zip(*samples[1:], strict=True)))))


if __name__ == "__main__":
    _run_rank(int(sys.argv[1]), Path(sys.argv[2]))
