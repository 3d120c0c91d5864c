"""RoundelStrategy, against Lightning in one process with the combined batch."""

import contextlib
import runpy

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import roundel.torch as hvd
from roundel.lightning import RoundelStrategy
from support import launch
from support.ranks import TWO, Job, on
from support.training import assert_same_on_all_ranks, no_warnings, shared_folder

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


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.layers[at].parameters(), lr=0.2) for at in (0, 3)]


@contextlib.contextmanager
def leaving_no_group():
    """The strategy starts one, and other tests share the job."""
    yield
    torch.distributed.destroy_process_group()


def trainer_with(**options):
    return lightning.Trainer(**{**QUIET, "enable_checkpointing": False, "max_epochs": 3, **options})


def fit_together(model, checkpoint=None, shard=False, **options):
    trainer = trainer_with(strategy=RoundelStrategy(shard=shard), **options)
    with no_warnings():
        trainer.fit(model, DataLoader(DATA, 4, True), DataLoader(DATA, 5), ckpt_path=checkpoint)
    assert_same_on_all_ranks(model.state_dict().values())
    return trainer


def fit_alone(model, data=(DATA, DATA), batch_size=4, **options):
    """Lightning's shards of a step are the next samples of this sampler's order."""
    sampler = DistributedSampler(data[0], 1, 0)
    model.apply(lambda module: setattr(module, "_to_sync", False))  # torchmetrics' own switch
    trainer = trainer_with(**options)
    trainer.fit(
        model, DataLoader(data[0], batch_size * hvd.size(), sampler=sampler), DataLoader(data[1], 7)
    )
    return trainer


def assert_alike(together, alone, **tolerances):
    for part in (lambda one: one.lightning_module.state_dict(), lambda one: one.callback_metrics):
        torch.testing.assert_close(part(together), part(alone), **tolerances)


@on(*JOBS)
@leaving_no_group()
def test_samplers_logging_accumulation_and_clipping_match_one_process():
    for options in {}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}:
        assert_alike(fit_together(Model(hvd.rank()), **options), fit_alone(Model(), **options))
    assert_alike(fit_together(Manual(hvd.rank())), fit_alone(Manual()))
    together = fit_together(Model(norm=nn.BatchNorm1d), sync_batchnorm=True)
    assert_alike(together, fit_alone(Model(norm=nn.BatchNorm1d)))
    assert type(together.model.layers[1]) is nn.BatchNorm1d
    assert (together.num_devices, together.num_nodes) == (hvd.size(), 1)


@on(*JOBS)
@leaving_no_group()
def test_mixed_precision_matches_one_process_and_overflows_on_all_ranks_alike():
    together, alone = (fit(Model(), precision="bf16-mixed") for fit in (fit_together, fit_alone))
    assert_alike(together, alone, rtol=0, atol=0.03)  # a few of bfloat16's roundings

    class Overflows(Model):
        def training_step(self, batch, index):
            overflows = index == 1 and self.trainer.global_rank == self.trainer.world_size - 1
            return super().training_step(batch) * (torch.inf if overflows else 1)

    scalers = [torch.amp.GradScaler("cpu", init_scale=1024) for _ in range(2)]
    together, alone = (
        fit(Overflows(), plugins=MixedPrecision("16-mixed", "cpu", scaler), gradient_clip_val=1)
        for fit, scaler in zip((fit_together, fit_alone), scalers, strict=True)
    )
    assert [scaler.get_scale() for scaler in scalers] == [128, 128]
    assert_alike(together, alone, rtol=0, atol=0.005)


@on(*JOBS)
@leaving_no_group()
def test_one_rank_writes_checkpoints_and_all_resume_and_stop_together():
    for shard in False, True:
        with shared_folder() as folder:
            saver = ModelCheckpoint(folder, monitor="held_out", save_top_k=1, save_last=True)
            fit_together(
                Model(), None, shard, max_epochs=2, enable_checkpointing=True, callbacks=saver
            )
            assert len(list(folder.iterdir())) == 2
            resumed = fit_together(Model(seed=7), saver.last_model_path, shard)
        assert_alike(resumed, fit_alone(Model()))
    # Only rank 0 decides to stop.
    stopper = EarlyStopping("held_out", min_delta=9, patience=1 + 9 * hvd.rank())
    assert fit_together(Model(), callbacks=stopper).current_epoch == 2


@on(*JOBS)
@leaving_no_group()
def test_means_weigh_uneven_ranks_and_predictions_are_not_padded():
    trainer, own = (
        trainer_with(strategy=RoundelStrategy(), use_distributed_sampler=False),
        hvd.rank(),
    )
    loader = DataLoader(TensorDataset(*DATA[own * 9 : own * 9 + 6 + own]), 4)
    chosen = [row for rank in range(hvd.size()) for row in range(rank * 9, rank * 9 + 6 + rank)]
    model = Model()
    (results,) = trainer.validate(model, loader, verbose=False)
    assert results["held_out"] == pytest.approx(model.loss(DATA[chosen]).item(), 1e-6)

    trainer = trainer_with(strategy=RoundelStrategy())
    rows = torch.cat(trainer.predict(model, DataLoader(TensorDataset(torch.arange(7)), 2)))
    assert sorted(hvd.allgather(rows).tolist()) == list(range(7))
    assert model.all_gather(torch.tensor(own)).tolist() == list(range(hvd.size()))


@on(*JOBS)
@leaving_no_group()
def test_too_little_data_a_prepared_loader_and_a_wrong_device_count_are_named():
    for count, message in (0, "the loader is empty"), (1, r"has 1 sample\(s\) for"):
        with pytest.raises(ValueError, match=message):
            trainer_with(strategy=RoundelStrategy()).fit(
                Model(), DataLoader(TensorDataset(*DATA[:count]))
            )
    for batch_size in 4, None:
        prepared = hvd.prepare(DataLoader(DATA, batch_size))
        with pytest.raises(ValueError, match="pass the loader that it came from"):
            trainer_with(strategy=RoundelStrategy()).fit(Model(), prepared)
    with pytest.raises(ValueError, match=r"devices=5(.|\n)*roundel run -np 5"):
        fit_together(Model(), devices=5)
    with pytest.raises(ValueError, match="num_nodes=4, but the job is on 1 host"):
        fit_together(Model(), num_nodes=4)


@on(*JOBS)
@leaving_no_group()
def test_a_prepared_loader_works_without_lightnings_sampler():
    together = trainer_with(strategy=RoundelStrategy(), use_distributed_sampler=False)
    together.fit(Model(hvd.rank()), hvd.prepare(DataLoader(DATA, 4)))
    alone = trainer_with()
    alone.fit(Model(), DataLoader(DATA, 4 * hvd.size()))
    assert_alike(together, alone)


@on(*JOBS)
@leaving_no_group()
def test_the_example_matches_one_process():
    example = runpy.run_path(str(launch.ROOT / "examples/lightning_digits.py"))
    options = {**QUIET, "enable_checkpointing": False, "max_epochs": 1, "precision": "64-true"}
    torch.manual_seed(hvd.rank())
    together = example["train"](example["Classifier"](), **options)
    torch.manual_seed(0)
    options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    assert_alike(together, fit_alone(example["Classifier"](), example["digits"](), 12, **options))
    assert together.callback_metrics["accuracy"] > 0.7
