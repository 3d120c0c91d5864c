"""Train ResNet-50 with Roundel and with DistributedDataParallel: same weights, and what speed?

Its argument is `weights` for the first, and for the second the dtype to train in.
"""

import sys

import torch
from torch import nn

import roundel.torch as hvd
from gpu_check.programs.device import on_gpu
from gpu_check.programs.job import IS_REHEARSAL, result
from gpu_check.programs.peer import pytorchs_group
from gpu_check.programs.resnet50 import BATCH, PIXELS, resnet50
from gpu_check.programs.timing import Step, medians, seconds_for

COMPARED_STEPS, TIMED_STEPS = 3, 20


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


def compare_speed(backend: str, dtype: torch.dtype) -> None:
    steps = [trainer(with_ddp, dtype, BATCH)[1] for with_ddp in (False, True)]
    ours, theirs = medians(steps, TIMED_STEPS)
    if not IS_REHEARSAL:
        result(
            f"a step of {BATCH} images on each rank: Roundel {ours * 1e3:.1f} ms, "
            f"DDP on {backend} {theirs * 1e3:.1f} ms, ratio {ours / theirs:.3f}"
            + " (a lone rank: one grouped allreduce, and none of the optimizer's hooks)"
            * (hvd.size() == 1)
        )


with on_gpu(), pytorchs_group() as peer:
    if sys.argv[1] == "weights":
        compare_weights()
    else:
        compare_speed(peer, getattr(torch, sys.argv[1]))
