"""Trains with prepare(), and measures an accuracy that does not depend on the number of ranks.

roundel run python examples/evaluate_digits.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import roundel.torch as hvd


def digits() -> tuple[TensorDataset, TensorDataset]:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float() / 16
    return TensorDataset(images[:1500], labels[:1500]), TensorDataset(images[1500:], labels[1500:])


def train(dataset: TensorDataset, epochs: int = 10) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = DataLoader(dataset, batch_size=25, shuffle=True, drop_last=True)
    model, optimizer, loader = hvd.prepare(model, optimizer, loader)
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model


@torch.no_grad()
def accuracy(model: nn.Module, dataset: TensorDataset) -> float:
    model.eval()
    correct = seen = 0
    for images, labels in hvd.prepare(DataLoader(dataset, batch_size=64), evaluation=True):
        correct += int((model(images).argmax(1) == labels).sum())
        seen += len(labels)
    return float(hvd.average_metric(correct, seen))


def main() -> None:
    training, test = digits()
    result = accuracy(train(training), test)
    hvd.print(f"test accuracy: {result:.2%} of {len(test)} digits")


if __name__ == "__main__":
    main()
