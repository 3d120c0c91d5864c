"""Train a small CNN on handwritten digits, each rank on its own shard.

python examples/train_digits.py                     # one process
roundel run python examples/train_digits.py         # a rank for each GPU
roundel run -np 2 python examples/train_digits.py --data /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
import math
import struct
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import roundel.torch as hvd

LEARNING_RATE = 0.01

Split = tuple[torch.Tensor, torch.Tensor]  # images and labels


def bundled_digits() -> tuple[Split, Split]:
    """The UCI digits of E. Alpaydin and C. Kaynak, as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def read_idx(folder: Path, stem: str, dims: int) -> torch.Tensor:
    """Read one MNIST-format file, compressed or not, under either of its usual names."""
    names = [f"{stem}{dash}idx{dims}-ubyte{gz}" for dash in "-." for gz in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        sys.exit(f"{folder} has no file {names[0]} or {names[1]}")
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        sys.exit(f"{path} is damaged: {error}")
    header = 4 + 4 * dims
    if len(data) < header or data[:4] != bytes([0, 0, 8, dims]):
        sys.exit(f"{path} is not an MNIST-format file of unsigned bytes in {dims} dimensions")
    shape = struct.unpack(f">{dims}I", data[4:header])
    if len(data) - header != math.prod(shape):
        sys.exit(f"{path} should hold {math.prod(shape)} values, but has {len(data) - header}")
    return torch.tensor(np.frombuffer(data, np.uint8, offset=header)).reshape(shape)


def mnist_split(folder: Path, prefix: str) -> Split:
    images = read_idx(folder, f"{prefix}-images", 3)
    labels = read_idx(folder, f"{prefix}-labels", 1)
    if len(images) != len(labels) or len(labels) == 0:
        sys.exit(f"{folder} has {len(images)} {prefix} images and {len(labels)} labels")
    return images.unsqueeze(1) / 255, labels.long()


def make_model(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, classes),
    )


def train(model: nn.Module, data: Split, epochs: int, batch_size: int) -> float:
    """Train in place, and return the samples per second of all ranks together."""
    images, labels = (part.to(hvd.device()) for part in data)
    model.to(hvd.device())
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    steps = len(labels) // batch_size
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    # Every rank draws the same order, and takes its own part of each batch.
    shuffler = torch.Generator().manual_seed(0)
    started = time.perf_counter()
    with tqdm(total=epochs * steps, unit="step", disable=hvd.rank() != 0) as progress:
        for epoch in range(epochs):
            order = torch.randperm(len(labels), generator=shuffler).to(hvd.device())
            for batch in order[: steps * batch_size].view(steps, batch_size):
                shard = batch[hvd.rank() :: hvd.size()]
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(
                    model(images[shard]), labels[shard], reduction="sum"
                )
                # Scaled so that the ranks' average is the batch's mean, even if shards differ.
                (loss * hvd.size() / batch_size).backward()
                optimizer.step()
                schedule.step()
                progress.update()
            last_loss = hvd.allreduce(loss.detach(), op=hvd.Sum).item() / batch_size
            progress.set_postfix(epoch=epoch + 1, loss=f"{last_loss:.3f}", refresh=False)
    return epochs * steps * batch_size / (time.perf_counter() - started)


@torch.no_grad()
def accuracy(model: nn.Module, data: Split) -> float:
    images, labels = (part.to(hvd.device()) for part in data)
    correct = torch.tensor(0, device=hvd.device())
    for batch in torch.arange(len(labels))[hvd.rank() :: hvd.size()].split(500):
        correct += (model(images[batch]).argmax(1) == labels[batch]).sum()
    return hvd.allreduce(correct, op=hvd.Sum).item() / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder of MNIST-format files")
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training data")
    parser.add_argument(
        "--batch-size", type=int, default=96, help="samples in a step, over all ranks"
    )
    args = parser.parse_args()

    hvd.init()
    if args.data is None:
        train_data, test_data = bundled_digits()
    else:
        train_data, test_data = mnist_split(args.data, "train"), mnist_split(args.data, "t10k")
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if not hvd.size() <= args.batch_size <= len(train_data[1]):
        parser.error(f"--batch-size must be from {hvd.size()} to {len(train_data[1])}")

    torch.manual_seed(0)
    model = make_model(classes=int(train_data[1].max()) + 1)
    speed = train(model, train_data, args.epochs, args.batch_size)
    score = accuracy(model, test_data)
    if hvd.rank() == 0:
        print(f"test accuracy: {score:.2%}")
        print(f"samples per second: {speed:,.0f} on {hvd.size()} rank(s), {hvd.device().type}")


if __name__ == "__main__":
    main()
