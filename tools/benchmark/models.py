"""The models that are trained. This also runs under Python 3.9, which Horovod's environment has."""

import time
from collections.abc import Callable

import torch
from torch import nn


def make_workload(key: str) -> tuple[nn.Module, torch.optim.Optimizer, tuple[int, ...]]:
    torch.manual_seed(0)
    model: nn.Module
    if key == "mlp":
        layers = nn.Linear(100, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        model = nn.Sequential(*layers)
        return model, torch.optim.SGD(model.parameters(), lr=1e-3), (128, 100)
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True) for _ in range(4))
    )
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5), (2, 64, 512)


def step_timer(
    model: nn.Module, optimizer: torch.optim.Optimizer, shape: tuple[int, ...], rank: int
) -> Callable[[], float]:
    """Returns a function that takes a step on a batch of this rank's own, and gives its seconds."""
    torch.manual_seed(rank)
    inputs, targets = torch.randn(shape), torch.randint(10, shape[:-1]).flatten()

    def step() -> float:
        started = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets).backward()
        optimizer.step()
        return time.perf_counter() - started

    return step
