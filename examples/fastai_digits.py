"""fastai on several ranks: only one callback differs from a script for one device.

roundel run python examples/fastai_digits.py
"""

import fastai.callback.all  # noqa: F401 - which gives Learner its schedules and progress bar
import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score, accuracy
from sklearn.datasets import load_digits
from torch import nn

from roundel.fastai import RoundelCallback


def make_learner(batch_size: int) -> Learner:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    samples = list(zip(pixels.to(torch.get_default_dtype()) / 16, labels, strict=True))
    loaders = DataLoaders.from_dsets(samples[:1440], samples[1440:], bs=batch_size, num_workers=0)
    return Learner(
        loaders,
        nn.Sequential(nn.Sequential(nn.Linear(64, 64), nn.ReLU()), nn.Linear(64, 10)),
        CrossEntropyLossFlat(),
        splitter=lambda model: [list(part.parameters()) for part in model],
        metrics=[accuracy, F1Score(average="macro")],
    )


def train(learner: Learner, epochs: int = 5) -> None:
    learner.fine_tune(epochs, base_lr=0.1, lr_mult=2)  # the head alone, and then all of it


if __name__ == "__main__":
    train(make_learner(batch_size=16).add_cb(RoundelCallback()))
