"""prepare(), Checkpoint, Objective, DDP and FSDP, each against one process."""

import copy
from collections.abc import Iterable

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import roundel
import roundel.torch as hvd
from gpu_check.programs.device import on_gpu
from gpu_check.programs.job import SCRATCH

hvd.init()
RANK, SIZE, DEVICE = hvd.rank(), hvd.size(), hvd.device()
BATCH = 4

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
DATA = TensorDataset(torch.randn(3 * SIZE * BATCH, 8), torch.randn(3 * SIZE * BATCH, 2))
MODEL = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def optimizer_of(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[list[torch.Tensor]]
) -> None:
    for inputs, targets in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def assert_trained(params: Iterable[torch.Tensor]) -> None:
    alone = copy.deepcopy(MODEL)
    train(alone, optimizer_of(alone), DataLoader(DATA, SIZE * BATCH))
    torch.testing.assert_close([param.cpu() for param in params], list(alone.parameters()))


def check_prepare() -> None:
    model = copy.deepcopy(MODEL)
    train(*hvd.prepare(model, optimizer_of(model), DataLoader(DATA, BATCH, num_workers=1)))
    assert all(param.device == DEVICE for param in model.parameters())
    assert_trained(model.parameters())


def check_checkpoint() -> None:
    """Each batch is two passes, and between them all is saved and made anew."""

    def resume() -> hvd.Checkpoint:
        model = copy.deepcopy(MODEL)
        model, optimizer = hvd.prepare(
            model, optimizer_of(model), shard=True, backward_passes_per_step=2
        )
        checkpoint = hvd.Checkpoint(SCRATCH / "prepared", model=model, optimizer=optimizer)
        checkpoint.restore()
        return checkpoint

    run = resume()
    for inputs, targets in hvd.prepare(DataLoader(DATA, BATCH)):
        run.optimizer.zero_grad()
        (nn.functional.mse_loss(run.model(inputs[:2]), targets[:2]) / 2).backward()
        run.save()
        run = resume()
        (nn.functional.mse_loss(run.model(inputs[2:]), targets[2:]) / 2).backward()
        run.optimizer.step()
    assert_trained(run.model.parameters())


def check_evaluation() -> None:
    norm = hvd.prepare(nn.BatchNorm1d(8, momentum=1.0))
    ((inputs, _),) = hvd.prepare(DataLoader(DATA, len(DATA)), evaluation=True)
    norm(inputs)
    hvd.average_batch_norm(norm)
    expected = DATA.tensors[0].mean(0)
    torch.testing.assert_close(norm.running_mean, expected.to(DEVICE))
    torch.testing.assert_close(hvd.average_metric(inputs.sum(0), len(inputs)), expected.numpy())


def check_objective() -> None:
    def distance(x: torch.Tensor, point: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (x - point).square().sum(), 2 * (x - point)

    points, x = DATA.tensors[0][:5].to(DEVICE), torch.ones(8, device=DEVICE)
    value, gradient = roundel.Objective(distance, points)(x)
    torch.testing.assert_close(value, (x - points).square().sum().item())
    torch.testing.assert_close(gradient, 2 * (x - points).sum(0))


def check_ddp_and_fsdp() -> None:
    distributed.init_process_group("roundel", "roundel://")
    loader = hvd.prepare(DataLoader(DATA, BATCH))
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(MODEL).to(DEVICE))
    train(wrapped, optimizer_of(wrapped), loader)
    assert_trained(wrapped.parameters())

    sharded, mesh = copy.deepcopy(MODEL).to(DEVICE), init_device_mesh(DEVICE.type, (SIZE,))
    for part in sharded[0], sharded[2], sharded:
        fully_shard(part, mesh=mesh)
    train(sharded, optimizer := optimizer_of(sharded), loader)
    checkpoint = hvd.Checkpoint(SCRATCH / "fsdp", model=sharded, optimizer=optimizer)
    checkpoint.save()
    train(sharded, optimizer, loader)
    checkpoint.restore()
    assert_trained(shard.full_tensor() for shard in sharded.state_dict().values())
    distributed.destroy_process_group()


with on_gpu(is_simulated=False):
    check_prepare()
    check_checkpoint()
    check_evaluation()
    check_objective()
    check_ddp_and_fsdp()
