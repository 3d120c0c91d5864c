"""An elastic PyTorch job in which everything is random: training.py JOB STEPS [STEPS_A_LIFE].

JOB is `sampler`, for Horovod's way, or `sharded`, which has a prepared loader and shard=True, and
commits part-way through its accumulations. A step here is a batch. It prints a digest of each
rank's model and running total. With STEPS_A_LIFE it waits to be killed after as many steps for each
life so far, so that it cannot outrun a campaign.
"""

import gc
import os
import sys

print("process", os.getpid(), flush=True)  # before the slow imports
gc.disable()  # which makes them a third quicker

import hashlib  # noqa: E402
import random  # noqa: E402
import time  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

import roundel.torch as hvd  # noqa: E402

BATCH = 8


@hvd.elastic.run
def train(state, loader, steps, last_step_of_life):
    sampler = getattr(state, "sampler", None)
    while state.step < steps:
        for index, (inputs, targets) in enumerate(loader):
            noise = random.random() * np.random.rand() / 10
            loss = nn.functional.mse_loss(state.model(inputs + noise), targets)
            loss.backward()
            state.step, state.total = state.step + 1, state.total + loss.item()
            if state.step % state.optimizer.backward_passes_per_step == 0:
                state.optimizer.step()
                state.scheduler.step()
                state.optimizer.zero_grad()
            if sampler is not None:
                sampler.record_batch(index, BATCH)
            print("step", state.step, flush=True)
            if state.step % 3 == 0:
                state.commit()
            if state.step >= last_step_of_life:
                print("waiting", flush=True)
                time.sleep(600)
        if sampler is not None:
            sampler.set_epoch(sampler.epoch + 1)


def main(job, steps, steps_a_life=10**9):
    hvd.init()
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(230, 16), torch.randn(230, 1))
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(hvd.rank())
    layers = nn.Linear(16, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 512), nn.Tanh()
    model = nn.Sequential(*layers, nn.Linear(512, 1))
    optimizer = torch.optim.Adam(model.parameters())
    if job == "sharded":
        loader = DataLoader(data, BATCH, shuffle=True)
        options = {"backward_passes_per_step": 4, "shard": True}
        model, optimizer, loader = hvd.prepare(model, optimizer, loader, **options)
        place = {"loader": loader}
    else:
        optimizer = hvd.DistributedOptimizer(optimizer)
        place = {"sampler": hvd.elastic.ElasticSampler(data)}
        loader = DataLoader(data, BATCH, **place)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9995)
    state = hvd.elastic.TorchState(
        model, optimizer, scheduler=scheduler, step=0, total=0.0, **place
    )

    life_ends = (int(os.environ.get("ROUNDEL_RESTART_COUNT", 0)) + 1) * steps_a_life
    train(state, loader, steps, life_ends if life_ends < steps else float("inf"))
    tensors = model.state_dict().values()
    assert all(tensor.isfinite().all() for tensor in tensors)
    bits = b"".join(one.numpy().tobytes() for one in tensors) + state.total.hex().encode()
    print("digest", hashlib.sha256(bits).hexdigest())


gc.freeze()
gc.enable()
main(sys.argv[1], *map(int, sys.argv[2:]))
