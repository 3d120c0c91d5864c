"""Two ranks that train once for each planted cause: python causes.py FOLDER CAUSE...

The models sleep in place of computing, so the causes stand out however busy the machine is.
"""

import contextlib
import os
import subprocess
import sys
import time
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader

import roundel.torch as hvd


@torch.compiler.disable
def pause(seconds):
    time.sleep(seconds)


class Model(nn.Linear):
    def __init__(self, seconds=0.04, outputs=4):
        super().__init__(1024, outputs)
        self.seconds = seconds

    def forward(self, batch):
        pause(self.seconds)
        return super().forward(batch)


class Slow(nn.Module):
    """A transform, and the data set that applies it."""

    def forward(self, sample):
        time.sleep(0.01)
        return sample

    def __getitem__(self, _index):
        return self(torch.randn(1024))

    def __len__(self):
        return 1000


def train(model, batches=None, steps=15, after_step=lambda _step: None, run=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), root_rank=0)
    for step, batch in zip(range(steps), batches or [torch.ones(8, 1024)] * steps, strict=False):
        optimizer.zero_grad()
        (run or model)(batch).sum().backward()
        optimizer.step()
        after_step(step)


def healthy():
    train(Model())


def slow_loader():
    train(Model(0.02), hvd.prepare(DataLoader(Slow(), batch_size=4)))


def slow_generator():
    data = Slow()
    model = Model(0.02)
    compiled = torch.compile(model, backend="eager")
    train(model, (torch.stack([data[0] for _ in range(4)]) for _ in range(99)), run=compiled)


def slow_rank():
    train(Model(0.06 if hvd.rank() == 1 else 0.02))


def slow_link():
    with contextlib.ExitStack() as stack:
        device = "to-host1" if hvd.rank() == 0 else "net0"
        limit = f"tc qdisc add dev {device} root tbf rate 80mbit burst 32k latency 2s"
        subprocess.run(limit.split(), check=True)
        stack.callback(subprocess.run, f"tc qdisc del dev {device} root".split(), check=True)
        train(Model(0.02, outputs=256))


def tiny_model():
    layers = nn.Linear(100, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    train(nn.Sequential(*layers), [torch.ones(32, 100)] * 300, steps=300)


def validation():
    def validate(step):
        if hvd.rank() == 0 and step % 8 == 7:
            with torch.no_grad():
                for _ in range(10):
                    model(torch.ones(8, 1024))

    model = Model(0.02)
    train(model, steps=26, after_step=validate)


def saving():
    train(Model(0.02), steps=26, after_step=lambda s: time.sleep(0.2 * (s % 8 == 7) * hvd.rank()))


def last_validation():
    model = Model(0.02)
    train(model)
    with torch.no_grad():
        for _ in range(20 * (hvd.rank() == 0)):
            model(torch.ones(8, 1024))
    hvd.barrier()


def slow_environment():
    """Time passes outside the model between its calls without gradients."""

    def act(_step):
        for _ in range(2):
            with torch.no_grad():
                compiled(torch.ones(1, 1024))
                Model(0.01)(torch.ones(1, 1024))
            time.sleep(0.03)

    graphs, layer = [], nn.Linear(1024, 4)
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    train(Model(0.01), after_step=act)
    assert len(graphs) == 1


def frozen_backbone():
    backbone, head = Model(0.04, outputs=1024), Model(0)
    train(head, run=lambda batch: head(torch.no_grad()(backbone)(batch)))
    for odd in torch.nested.nested_tensor([torch.ones(2, 4)]), torch.tensor(1.0):
        nn.Sequential(nn.ReLU(), nn.Linear(4, 4) if odd.is_nested else nn.PReLU())(odd)
        torch.ones(1, requires_grad=True).backward()


def many_threads():
    torch.set_num_threads(4 * len(os.sched_getaffinity(0)))
    train(Model(0, outputs=512), [torch.ones(2048, 1024)] * 40, steps=40)
    torch.set_num_threads(1)


def compiled_whole():
    """The model is called from inside a graph, which must not break."""
    model = nn.Linear(1024, 4)
    whole = torch.compile(lambda batch: model(batch).relu(), backend="eager", fullgraph=True)
    train(model, run=lambda batch: (time.sleep(0.04), whole(batch))[1])


def accumulation():
    """Two optimizers, and two batches in a step, each of which takes 20 ms to make."""
    model, other = Model(0.01), nn.Linear(4, 4)
    optimizers = [torch.optim.SGD(one.parameters(), lr=0) for one in (model, other)]
    for _ in range(12):
        for _ in range(2):
            time.sleep(0.02)
            other(model(torch.ones(8, 1024))).sum().backward()
        for optimizer in optimizers:
            optimizer.step()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    backward = torch.autograd.backward
    for cause in sys.argv[2:]:
        os.environ["ROUNDEL_REPORT"] = f"{sys.argv[1]}/{cause}.html"
        hvd.init()
        globals()[cause]()
        hvd.shutdown()
        assert torch.autograd.backward is backward
        assert not nn.modules.module._global_forward_pre_hooks
        assert not nn.modules.module._global_forward_hooks
