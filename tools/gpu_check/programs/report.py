"""The report's times against PyTorch's own events, and NVML's readings against CUDA's."""

import json
import os
import statistics
import time
from typing import Any

import torch
from torch import nn

import roundel.torch as hvd
from gpu_check.programs.device import on_gpu
from gpu_check.programs.job import SCRATCH, result

PAGE = SCRATCH / "report.html"
STEPS = 60
BALLAST_BYTES = 256 << 20

os.environ["ROUNDEL_REPORT"] = str(PAGE)
hvd.init()
RANK, DEVICE = hvd.rank(), hvd.device()
IS_CUDA = DEVICE.type == "cuda"  # a rehearsal has only the CPU


class HostEvent:
    def __init__(self) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1000 * (later._time - self._time)


def mark() -> Any:
    if not IS_CUDA:
        return HostEvent()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


class Slow(nn.Linear):
    """On a GPU the host is out of it at once, so only the device's clock can time it."""

    def __init__(self) -> None:
        super().__init__(8, 8, device=DEVICE)
        self._spans: list[tuple[Any, Any]] = []

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        start = mark()
        torch.cuda._sleep(50_000_000) if IS_CUDA else time.sleep(0.03)
        self._spans.append((start, mark()))
        return super().forward(batch)

    def seconds(self) -> float:
        return statistics.fmean(start.elapsed_time(end) for start, end in self._spans[3:]) / 1000


def main() -> None:
    model, ballast = Slow(), torch.ones(BALLAST_BYTES, dtype=torch.uint8, device=DEVICE)
    with on_gpu(is_simulated=False):
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0), root_rank=0)
        for _ in range(STEPS):
            loss = model(ballast[:8].float()).sum()
            loss.backward()
            optimizer.step()
            loss.item()
    hvd.shutdown()
    if RANK != 0:
        return

    report = json.loads(PAGE.with_suffix(".json").read_text())
    summary = report["summary"][0]
    ratio = summary["step"]["compute"] / model.seconds()
    assert report["steps"] >= STEPS - 6, report["steps"]
    assert 0.9 < ratio < 1.5, summary
    assert report["ranks"][0]["is_timed_on_gpu"] == IS_CUDA
    if IS_CUDA:
        assert summary["gpu_memory"] >= BALLAST_BYTES, summary
        assert report["ranks"][0]["gpu"] == torch.cuda.get_device_name(DEVICE)
        readings = {name: value for name, value in summary.items() if name.startswith("gpu_")}
        result(f"the report's compute is {ratio:.2f}x PyTorch's, and NVML gave {readings}")


if __name__ == "__main__":
    main()
