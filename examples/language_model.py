"""A recurrent language model that keeps `model.hidden` from one batch to the next.

    roundel run python examples/language_model.py [TEXT_FILE]

DataParallel loses that state, since it runs copies of the model. Here the model is not wrapped, and
each rank reads an unbroken stretch of the text.
"""

import argparse
import math
import pydoc_data.topics
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import roundel.torch as hvd

STREAMS, WINDOW = 16, 32


class LanguageModel(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)
        self.hidden: Tensor | None = None

    def forward(self, tokens: Tensor) -> Tensor:
        outputs, hidden = self.gru(self.embedding(tokens), self.hidden)
        self.hidden = hidden.detach()
        logits: Tensor = self.head(outputs)
        return logits.transpose(1, 2)


def make_loader(text: bytes) -> DataLoader[tuple[Tensor, ...]]:
    """Row i of each batch goes on where row i of the batch before stopped."""
    batches = (len(text) - 1) // (STREAMS * WINDOW)
    tokens = torch.tensor(list(text[: batches * STREAMS * WINDOW + 1]))
    inputs, targets = (
        part.view(STREAMS, batches, WINDOW).transpose(0, 1).reshape(-1, WINDOW)
        for part in (tokens[:-1], tokens[1:])
    )
    return DataLoader(TensorDataset(inputs, targets), batch_size=STREAMS)


def train(model: LanguageModel, text: bytes, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = make_loader(text)
    model, optimizer, loader = hvd.prepare(model, optimizer, loader, split="contiguous")
    for epoch in range(epochs):
        model.hidden, total = None, 0.0
        for inputs, targets in loader:
            optimizer.zero_grad()
            summed = nn.functional.cross_entropy(model(inputs), targets, reduction="sum")
            loss = hvd.average_loss(summed, targets.numel())  # over all ranks' tokens
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            total += loss.item()
        bits = total / len(loader) / math.log(2)
        hvd.print(f"epoch {epoch}: {bits:.2f} bits per byte, in {len(loader)} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="a text file (default: Python's manual)")
    parser.add_argument("--epochs", type=int, default=2, help="passes over the training data")
    args = parser.parse_args()
    manual = "".join(pydoc_data.topics.topics.values())[:200_000].encode()
    train(LanguageModel(), args.text.read_bytes() if args.text else manual, args.epochs)


if __name__ == "__main__":
    main()
