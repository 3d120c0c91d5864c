"""Training scripts as people write them for torchrun. None knows of Roundel.

    roundel run -np N python stock_scripts.py FOLDER NAME...

Each takes STEPS steps of SGD, on batches of 6 that N ranks share, and saves its weights as NAME.pt.
"""

import sys
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS, BATCH = 4, 6
_generator = torch.Generator().manual_seed(1)
INPUTS, TARGETS = (torch.randn(STEPS * BATCH, n, generator=_generator) for n in (5, 2))
loss_of = nn.functional.mse_loss


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 2))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batches(rank=0, size=1):
    pairs = zip(INPUTS.split(BATCH), TARGETS.split(BATCH), strict=True)
    return [(inputs[rank::size], targets[rank::size]) for inputs, targets in pairs]


def train(model, optimizer, pairs):
    for inputs, targets in pairs:
        optimizer.zero_grad()
        loss_of(model(inputs), targets).backward()
        optimizer.step()


def with_accelerate(_folder):
    import accelerate

    accelerator, model = accelerate.Accelerator(), make_model()
    loader = DataLoader(TensorDataset(INPUTS, TARGETS), BATCH // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    seen = []
    for inputs, targets in loader:
        optimizer.zero_grad()
        accelerator.backward(loss_of(model(inputs), targets))
        optimizer.step()
        seen.append(accelerator.gather_for_metrics(targets))
    assert torch.equal(torch.cat(seen), TARGETS)
    return accelerator.get_state_dict(model)


def with_lightning(folder):
    import os

    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            loss = loss_of(self.model(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return sgd(self)

        def train_dataloader(self):
            data = TensorDataset(INPUTS, TARGETS)
            sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
            return DataLoader(data, BATCH // self.trainer.world_size, sampler=sampler)

    module, ranks = Module(), int(os.environ["WORLD_SIZE"])
    trainer = lightning.Trainer(
        strategy="ddp", devices=ranks, max_epochs=1, default_root_dir=folder
    )
    trainer.fit(module)
    return module.model.state_dict()


def with_fsdp(folder):
    """Half-way, a new model and optimizer take over from a distributed checkpoint."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    def sharded():
        model = make_model()
        for module in model[0], model[2], model:
            fully_shard(module)
        return model, sgd(model)

    pairs = batches(dist.get_rank(), dist.get_world_size())
    model, optimizer = sharded()
    train(model, optimizer, pairs[:2])
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoint.async_save(state, checkpoint_id=folder / "checkpoint").result()

    model, optimizer = sharded()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoint.load(state, checkpoint_id=folder / "checkpoint")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(model, optimizer, pairs[2:])
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def with_tensor_parallel(_folder):
    from torch.distributed.tensor import parallel

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(make_model(), mesh, plan)
    train(model, sgd(model), batches())
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def with_pipeline(_folder):
    """The two stages are on the first rank and the last."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    ends = [0, dist.get_world_size() - 1]
    group, weights = dist.new_group(ends), {}
    if dist.get_rank() in ends:
        index = ends.index(dist.get_rank())
        layers = make_model()[2:] if index else make_model()[:2]
        stage = PipelineStage(layers, index, 2, torch.device("cpu"), group=group)
        schedule, optimizer = Schedule1F1B(stage, 3, loss_fn=loss_of), sgd(layers)
        for inputs, targets in batches():
            optimizer.zero_grad()
            schedule.step(target=targets) if index else schedule.step(inputs)
            optimizer.step()
        weights = layers.state_dict()
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, weights)
    return {name: value for part in parts for name, value in part.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in sys.argv[2:]:
        if name not in ("accelerate", "lightning") and not dist.is_initialized():
            dist.init_process_group()
        weights = globals()[f"with_{name}"](folder)
        carrier = dist.group.WORLD._get_backend(torch.device("cpu")).name()
        torch.save((carrier, weights), folder / f"{name}-{dist.get_rank()}.pt")
