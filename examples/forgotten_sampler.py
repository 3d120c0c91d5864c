"""A Horovod-style script that gets no faster with more ranks, the warning it gets, and the fix.

roundel run -np 2 python examples/forgotten_sampler.py
roundel run -np 2 python examples/forgotten_sampler.py --fixed
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import roundel.torch as hvd


def steps_in_an_epoch(is_fixed: bool) -> int:
    hvd.init()
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    loader = DataLoader(TensorDataset(pixels.float() / 16, labels), batch_size=32, shuffle=True)
    if is_fixed:
        loader = hvd.prepare(loader)

    model = nn.Linear(64, 10).to(hvd.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), root_rank=0)
    steps = 0
    for images, targets in loader:
        optimizer.zero_grad()
        logits = model(images.to(hvd.device()))
        nn.functional.cross_entropy(logits, targets.to(hvd.device())).backward()
        optimizer.step()
        steps += 1
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fixed", action="store_true", help="divide the data among the ranks")
    steps = steps_in_an_epoch(parser.parse_args().fixed)
    if hvd.rank() == 0:
        print(f"an epoch takes {steps} steps on {hvd.size()} rank(s)")


if __name__ == "__main__":
    main()
