"""Logged values and predictions, against Lightning in one process with the combined batch."""

import contextlib
import io
import sys

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    BasePredictionWriter,
    EarlyStopping,
    ModelCheckpoint,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchmetrics.retrieval import RetrievalMAP

import roundel.torch as hvd
from support import launch
from support.lightning import DATA, JOBS, Model, alone, assert_alike, leaving_no_group, together
from support.ranks import on
from support.training import shared_folder

VALUES = torch.rand(60, generator=torch.Generator().manual_seed(0))


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class History(Logger):
    name = version = "history"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, _params):
        pass


class Measures(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("binary", dist_sync_on_step=True)
        self.auroc = torchmetrics.AUROC("binary")  # with lists to concatenate
        self.precision = RetrievalMAP()  # with lists of an item for each batch
        self.total = torchmetrics.SumMetric()  # which is neither logged nor reset
        self.seen = []

    def validation_step(self, x, _index, dataloader_idx=0):
        self.seen.append(x)
        for sync_dist in False, True:
            options = {"sync_dist": sync_dist, "on_step": True, "on_epoch": True}
            self.log(f"mean {sync_dist}", x.mean(), **options)
            for name in "sum", "max", "min":
                self.log(f"{name} {sync_dist}", getattr(x, name)(), reduce_fx=name, **options)
        self.log("only by step", x.double().mean(), on_step=True, on_epoch=False)
        if len(large := x[x > 0.7]):
            self.log("of some", large.mean(), batch_size=len(large))
        labels = (x * 100).long() % 2
        self.accuracy(x, labels)
        self.auroc.update(x, labels)
        self.precision.update(x, labels, (x * 1000).long() % 3)
        self.total.update(x)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log_dict({"auroc": self.auroc, "precision": self.precision})

    def on_validation_epoch_end(self):
        own = torch.cat([torch.empty(0), *self.seen])
        self.seen.clear()
        self.log("total", self.total.compute())
        self.log("median", self.all_gather(own).flatten().median())
        self.log("count", float(len(own)), reduce_fx="sum", sync_dist=True)
        self.log("count, read back", self.trainer.callback_metrics["count"])
        self.log("own mean", own.mean())
        if len(own):
            self.log("own largest", own.max(), reduce_fx="max", sync_dist=True)
        if self.trainer.is_global_zero:
            self.log("from rank 0", 7.0, rank_zero_only=True)

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


def evaluate(make_trainer, loaders, method="validate", **options):
    """The results and the logger's rows, of two runs with one model."""
    trainer, model = make_trainer(logger=History(), **options), Measures()
    results = [getattr(trainer, method)(model, loaders, verbose=False) for _ in range(2)]
    return results, trainer.logger.rows


def assert_evaluates_alike(make_loaders, **options):
    """`make_loaders` is told how many ranks' batches are in one of its own."""
    ours = evaluate(together, make_loaders(1), **options)
    theirs = evaluate(alone, make_loaders(hvd.size()), **options)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@on(*JOBS)
@leaving_no_group()
def test_uneven_batches_uneven_numbers_of_them_and_ranks_with_none():
    for count, size in (1, 2), (5, 2), (7, 1), (11, 4):
        assert_evaluates_alike(lambda n: DataLoader(VALUES[:count], size * n))  # noqa: B023


@on(*JOBS)
@leaving_no_group()
def test_several_loaders_streams_and_limits():
    def several(n):
        parts = VALUES[:7], VALUES[7:8], Stream(VALUES[8:21]), VALUES[21:40]
        return [DataLoader(part, 2 * n) for part in parts]

    assert_evaluates_alike(several, method="test")
    assert_evaluates_alike(several, limit_val_batches=2)
    assert_evaluates_alike(lambda n: DataLoader(VALUES[:19], 3 * n), limit_val_batches=0.5)


@on(*JOBS)
@leaving_no_group()
def test_data_that_the_program_divides_counts_once():
    values, size, rank = VALUES[:13], hvd.size(), hvd.rank()
    expected, _ = evaluate(alone, DataLoader(values, 2))
    padded = DataLoader(values, 2, sampler=DistributedSampler(values, size, rank))
    own = DataLoader(values.tensor_split([0, 2][: size - 1])[rank], 2)  # rank 0 has none
    for loader, is_shared_out in (padded, True), (padded, False), (own, False):
        results, _ = evaluate(together, loader, use_distributed_sampler=is_shared_out)
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-6)


@on(*JOBS)
@leaving_no_group()
def test_stopping_saving_and_plateaus_follow_the_values_of_one_process():
    class Monitored(Model):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

        def training_step(self, batch):
            self.accuracy(self.layers(batch[0]), batch[1])
            self.log("accuracy", self.accuracy, on_epoch=True, prog_bar=True)
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("held_out", self.loss(batch))

        def on_train_epoch_end(self):
            self.log("late", self.layers(self.last).mean())

        def on_train_batch_end(self, _output, batch, _index):
            self.last = batch[0]

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=2)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, "min", 0.9, 0, threshold=0.3
            )
            by_step = {"scheduler": plateau, "monitor": "loss_step", "interval": "step"}
            return [optimizer], [by_step]

    def fit(make_trainer, n, folder):
        savers = [
            ModelCheckpoint(folder / "a", monitor="held_out"),
            ModelCheckpoint(folder / "b", monitor="loss_step", every_n_train_steps=1),
            ModelCheckpoint(folder / "c", monitor="late"),
        ]
        stopper = EarlyStopping("held_out", min_delta=0.05, patience=1)
        trainer = make_trainer(
            callbacks=[*savers, stopper, TQDMProgressBar()],  # which only rank 0 shows
            enable_checkpointing=True,
            enable_progress_bar=True,
            max_epochs=30,
            num_sanity_val_steps=-1,
            logger=History(),
            log_every_n_steps=1,
        )
        held_out = torch.utils.data.Subset(DATA, range(7))
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.fit(Monitored(), DataLoader(DATA, 9 * n), DataLoader(held_out, n))
        scores = [one.best_model_score for one in savers]
        return trainer, (scores, stopper.best_score, trainer.logger.rows)

    with shared_folder() as folder:
        ours, our_history = fit(together, 1, folder)
        theirs, their_history = fit(alone, hvd.size(), folder / str(hvd.rank()))
    assert ours.current_epoch == theirs.current_epoch < 30
    assert ours.optimizers[0].param_groups[0]["lr"] < 2
    assert_alike(ours, theirs)
    torch.testing.assert_close(our_history, their_history, rtol=1e-4, atol=1e-5)


@on(*JOBS)
@leaving_no_group()
def test_each_sample_is_predicted_once_and_all_ranks_run_the_hooks():
    class Echo(lightning.LightningModule):
        def predict_step(self, batch):
            return batch

    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, _trainer, _module, _predictions, batch_indices):
            self.indices = [index for batch in batch_indices[0] for index in batch]

    for loader, count in (
        (DataLoader(range(1)), 1),
        (DataLoader(range(7), 2, shuffle=True, drop_last=True), 7),
        (DataLoader(range(5), batch_sampler=[[4, 0], [1], [3, 2]]), 5),
        (DataLoader(Stream(range(7)), 2), 7),
    ):
        writer = Writer("epoch")
        rows = [
            int(row) for one in together(callbacks=writer).predict(Echo(), loader) for row in one
        ]
        assert sorted(row for part in hvd.allgather_object(rows) for row in part) == [*range(count)]
        assert writer.indices == ([] if isinstance(loader.dataset, Stream) else rows)


@on(*JOBS)
@leaving_no_group()
def test_what_a_step_cannot_do_without_all_ranks_is_named():
    class Gathers(lightning.LightningModule):
        def __init__(self, call):
            super().__init__()
            self.total, self.call, self.answers = torchmetrics.SumMetric(), call, []

        def validation_step(self, x):
            self.total.update(x)
            if len(self.answers) == 0:
                self.answers.append(self.call(self, x))
                return
            with pytest.raises(RuntimeError, match="make that call in on_validation_epoch_end"):
                self.call(self, x)
            self.answers.append("refused")

    values = torch.arange(hvd.size() + 1.0)
    for call, first in (
        (lambda model, x: model.all_gather(x), values[:-1, None]),
        (lambda model, _x: model.total.compute(), values[:-1].sum()),
    ):
        together().validate(model := Gathers(call), DataLoader(values), verbose=False)
        assert torch.equal(model.answers[0], first)
        assert model.answers[1:] == ["refused"] * (hvd.rank() == 0)

    class Iterates(lightning.LightningModule):
        def validation_step(self, dataloader_iter):
            next(dataloader_iter)

    with pytest.raises(ValueError, match="make it take `batch`"):
        together().validate(Iterates(), DataLoader(values))

    pair = CombinedLoader({"a": DataLoader(values), "b": DataLoader(VALUES)}, "min_size")
    model = Gathers(None)
    model.validation_step = lambda _batch: None
    with pytest.raises(ValueError, match='mode="sequential"'):
        together().validate(model, pair)


GATHERS_EACH_BATCH = """
import lightning, torch
from support.lightning import together

class Gathers(lightning.LightningModule):
    outputs = []

    def validation_step(self, x):
        self.outputs.append(x)

    def on_validation_epoch_end(self):
        self.all_gather(self.outputs)

together().validate(Gathers(), torch.utils.data.DataLoader(range(3)))
"""


@pytest.mark.full
def test_a_gather_for_each_of_an_uneven_number_of_batches_is_named():
    command = launch.ROUNDEL, "run", "-np", 2, sys.executable, "-c", GATHERS_EACH_BATCH
    finished = launch.run(command, {"ROUNDEL_DEADLOCK_SECONDS": 1})
    assert finished.returncode != 0
    assert "Concatenate the tensors first" in finished.stdout
