"""Train ResNet-50 with Roundel and with DistributedDataParallel: same weights, and what speed?

Its argument, `weights` or `speed`, says which of the two to find out.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable

import torch
from torch import distributed, nn

import roundel.torch as hvd
from gpu_check.programs.device import on_gpu
from gpu_check.programs.job import IS_REHEARSAL, SCRATCH, result

WIDTH, BATCH, PIXELS, TIMED_STEPS = (4, 4, 32, 1) if IS_REHEARSAL else (64, 32, 224, 20)
COMPARED_STEPS = 3
REPEATS = 5

Step = Callable[[], None]


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU()),
            *(convolution(width, width, 3, stride), nn.ReLU()),
            convolution(width, 4 * width, 1),
        )
        is_same = inputs == 4 * width
        self.shortcut = nn.Identity() if is_same else convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(images) + self.shortcut(images))


def resnet50() -> nn.Module:
    layers = [convolution(3, WIDTH, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = WIDTH
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, WIDTH << stage, 2 if stage and not block else 1))
            channels = 4 * WIDTH << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def trainer(with_ddp: bool, dtype: torch.dtype, batch: int) -> tuple[nn.Module, Step]:
    torch.manual_seed(0)
    model = resnet50().to(hvd.device(), dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    forward = nn.parallel.DistributedDataParallel(model) if with_ddp else model
    if not with_ddp:
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), root_rank=0)
    torch.manual_seed(1 + hvd.rank())
    images = torch.randn(batch, 3, PIXELS, PIXELS).to(hvd.device(), dtype)
    labels = torch.randint(1000, (batch,)).to(hvd.device())

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(forward(images), labels).backward()
        # Alone, DistributedOptimizer hooks nothing, while DDP still fills and reduces its buckets.
        if hvd.size() == 1 and not with_ddp:
            hvd.grouped_allreduce_([one.grad for one in model.parameters() if one.grad is not None])
        optimizer.step()

    return model, step


def seconds_for(step: Step, steps: int) -> float:
    """The device is idle before and after, so the two libraries never have work on it at once."""

    def settle() -> float:
        if hvd.device().type == "cuda":
            torch.cuda.synchronize()
        hvd.barrier()
        return time.perf_counter()

    start = settle()
    for _ in range(steps):
        step()
    return (settle() - start) / steps


def compare_weights() -> None:
    # In float32, a deep network magnifies the order of the additions until it hides real errors.
    weights = []
    for with_ddp in (False, True):
        model, step = trainer(with_ddp, torch.float64, batch=4)
        seconds_for(step, COMPARED_STEPS)
        weights.append(nn.utils.parameters_to_vector(model.parameters()).detach().cpu())
    torch.testing.assert_close(weights[0], weights[1], rtol=0, atol=1e-7)
    assert torch.equal(hvd.broadcast(weights[0], 0), weights[0]), "the ranks' weights differ"
    gap = (weights[0] - weights[1]).abs().max()
    result(f"after {COMPARED_STEPS} steps, the weights are within {gap:.1e} of DDP's")


def compare_speed(backend: str) -> None:
    steps = [trainer(with_ddp, torch.float32, BATCH)[1] for with_ddp in (False, True)]
    samples = [[seconds_for(step, TIMED_STEPS) for step in steps] for _ in range(1 + REPEATS)]
    ours, theirs = map(statistics.median, zip(*samples[1:], strict=True))
    if not IS_REHEARSAL:
        result(
            f"a step of {BATCH} images on each rank: Roundel {ours * 1e3:.1f} ms, "
            f"DDP on {backend} {theirs * 1e3:.1f} ms, ratio {ours / theirs:.3f}"
            + " (a lone rank: one grouped allreduce, and none of the optimizer's hooks)"
            * (hvd.size() == 1)
        )


def main() -> None:
    backend = "nccl" if hvd.size() <= torch.cuda.device_count() else "gloo"
    warnings.filterwarnings("ignore", "torch.distributed has an NCCL")  # see seconds_for()
    meeting_place = f"file://{SCRATCH}/store"
    distributed.init_process_group(backend, meeting_place, rank=hvd.rank(), world_size=hvd.size())
    compare_weights() if sys.argv[1] == "weights" else compare_speed(backend)
    distributed.destroy_process_group()


with on_gpu():
    main()
