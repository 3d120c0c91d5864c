"""Lightning on several ranks: only the strategy differs from a script for one device.

roundel run python examples/lightning_digits.py
"""

from typing import Any

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from roundel.lightning import RoundelStrategy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        is_right = self.layers(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", is_right.float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def digits() -> tuple[TensorDataset, TensorDataset]:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float() / 16
    return TensorDataset(images[:1440], labels[:1440]), TensorDataset(images[1440:], labels[1440:])


def train(model: Classifier, **options: Any) -> lightning.Trainer:
    training, validation = digits()
    trainer = lightning.Trainer(
        strategy=RoundelStrategy(), accumulate_grad_batches=2, gradient_clip_val=1.0, **options
    )
    trainer.fit(model, DataLoader(training, 12, shuffle=True), DataLoader(validation, 50))
    return trainer


if __name__ == "__main__":
    finished = train(Classifier(), max_epochs=5)
    finished.print(f"validation accuracy: {finished.callback_metrics['accuracy']:.1%}")
