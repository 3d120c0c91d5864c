"""Times a step of FSDP in bfloat16 on Roundel's back end, against PyTorch's own group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import roundel.torch as hvd
from gpu_check.programs.device import on_gpu
from gpu_check.programs.job import IS_REHEARSAL, result
from gpu_check.programs.peer import pytorchs_group
from gpu_check.programs.timing import medians

WIDTH, LAYERS, ROWS = (8, 2, 4) if IS_REHEARSAL else (4096, 8, 2048)


def trainer(group: Any) -> Callable[[], torch.Tensor]:
    """Its step returns the loss."""
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
    model = nn.Sequential(*layers).to(hvd.device())
    mesh = DeviceMesh.from_group(group, hvd.device().type)
    for part in (*layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1 + hvd.rank())
    inputs = torch.randn(ROWS, WIDTH).to(hvd.device())

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = (model(inputs) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


with on_gpu(is_simulated=False), pytorchs_group() as peer:
    steps = trainer(distributed.new_group(backend="roundel")), trainer(distributed.group.WORLD)
    ours, theirs = medians(steps, 10)
    losses = [step().item() for step in steps]
    torch.testing.assert_close(losses[0], losses[1], rtol=0.02, atol=0)
    if not IS_REHEARSAL:
        result(
            f"Roundel {ours * 1e3:.1f} ms, {peer} {theirs * 1e3:.1f} ms, ratio {ours / theirs:.3f}"
        )
