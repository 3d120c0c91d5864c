"""A LightningModule, and Trainers with and without Roundel."""

import contextlib

import lightning
import torch
import torchmetrics
from torch import distributed, nn
from torch.utils.data import TensorDataset

from roundel.lightning import RoundelStrategy
from support.ranks import TWO, Job

JOBS = TWO, Job(3, "ROUNDEL_BUCKET_SIZE=64", is_full=True)
INPUTS = torch.randn(54, 5, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, (INPUTS.sum(1) > 0).long())
QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)


class Model(lightning.LightningModule):
    def __init__(self, seed=0, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(5, 8), norm(8), nn.Tanh(), nn.Linear(8, 2))
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=2)

    def loss(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.auroc.update(self.layers(batch[0]), batch[1])
        self.log("auroc", self.auroc)
        self.log("held_out", self.loss(batch), sync_dist=True)
        self.log("largest", batch[0].max(), reduce_fx="max", sync_dist=True)

    def predict_step(self, batch):
        return batch[0]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


@contextlib.contextmanager
def leaving_no_group():
    """The strategy starts one, and other tests share the job."""
    yield
    if distributed.is_initialized():
        distributed.destroy_process_group()


def together(shard=False, **options):
    return _trainer_with(strategy=RoundelStrategy(shard=shard), **options)


def alone(**options):
    """Plain Lightning, with no process group through which TorchMetrics could gather."""
    with leaving_no_group():
        return _trainer_with(**options)


def _trainer_with(**options):
    return lightning.Trainer(**{**QUIET, "enable_checkpointing": False, "max_epochs": 3, **options})


def assert_alike(ours, theirs, **tolerances):
    for part in (lambda one: one.lightning_module.state_dict(), lambda one: one.callback_metrics):
        torch.testing.assert_close(part(ours), part(theirs), **tolerances)
