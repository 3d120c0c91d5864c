"""Training with RoundelStrategy, against Lightning in one process with the combined batch."""

import runpy

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import roundel.torch as hvd
from support import launch
from support.lightning import (
    DATA,
    JOBS,
    QUIET,
    Model,
    alone,
    assert_alike,
    leaving_no_group,
    together,
)
from support.ranks import on
from support.training import assert_same_on_all_ranks, no_warnings, shared_folder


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


class Stream(IterableDataset):
    def __init__(self, rows=range(54)):
        self.rows = rows

    def __iter__(self):
        return (DATA[row] for row in self.rows)


class Batches:
    """A loader that is not PyTorch's."""

    def __iter__(self):
        return iter(DataLoader(DATA, 3))


def shuffled(batch_size):
    """In an order that depends on the epoch alone."""
    return DataLoader(DATA, batch_size, sampler=DistributedSampler(DATA, 1, 0))


def fit_together(model, checkpoint=None, shard=False, **options):
    trainer = together(shard, **options)
    with no_warnings():
        trainer.fit(model, shuffled(4), DataLoader(DATA, 5), ckpt_path=checkpoint)
    assert_same_on_all_ranks(model.state_dict().values())
    return trainer


def fit_alone(model, **options):
    trainer = alone(**options)
    trainer.fit(model, shuffled(4 * hvd.size()), DataLoader(DATA, 7))
    return trainer


@on(*JOBS)
@leaving_no_group()
def test_samplers_logging_accumulation_and_clipping_match_one_process():
    for options in {}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}:
        assert_alike(fit_together(Model(hvd.rank()), **options), fit_alone(Model(), **options))
    assert_alike(fit_together(Manual(hvd.rank())), fit_alone(Manual()))
    ours = fit_together(Model(norm=nn.BatchNorm1d), sync_batchnorm=True)
    assert_alike(ours, fit_alone(Model(norm=nn.BatchNorm1d)))
    assert type(ours.model.layers[1]) is nn.BatchNorm1d
    assert (ours.num_devices, ours.num_nodes) == (hvd.size(), 1)


@on(*JOBS)
@leaving_no_group()
def test_mixed_precision_matches_one_process_and_overflows_on_all_ranks_alike():
    ours, theirs = (fit(Model(), precision="bf16-mixed") for fit in (fit_together, fit_alone))
    assert_alike(ours, theirs, rtol=0, atol=0.03)  # a few of bfloat16's roundings

    class Overflows(Model):
        def training_step(self, batch, index):
            overflows = index == 1 and self.trainer.global_rank == self.trainer.world_size - 1
            return super().training_step(batch) * (torch.inf if overflows else 1)

    scalers = [torch.amp.GradScaler("cpu", init_scale=1024) for _ in range(2)]
    ours, theirs = (
        fit(Overflows(), plugins=MixedPrecision("16-mixed", "cpu", scaler), gradient_clip_val=1)
        for fit, scaler in zip((fit_together, fit_alone), scalers, strict=True)
    )
    assert [scaler.get_scale() for scaler in scalers] == [128, 128]
    assert_alike(ours, theirs, rtol=0, atol=0.005)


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
def test_every_kind_of_loader_gives_the_batches_of_one_process():
    size, rank = hvd.size(), hvd.rank()
    theirs = alone(max_epochs=2)
    theirs.fit(Model(), DataLoader(DATA, 3 * size))
    own = Stream(range(rank, 54, size))
    for loader, options in (
        (DataLoader(DATA, 3), {}),  # which Lightning's sampler would shuffle
        (DataLoader(Stream(), 3), {}),
        (Batches(), {}),
        (DataLoader(DATA, 3, sampler=DistributedSampler(DATA, size, rank, shuffle=False)), {}),
        (hvd.prepare(DataLoader(DATA, 3)), {}),
        (hvd.prepare(DataLoader(own, 3), split="own"), {}),
        (DataLoader(own, 3), {"use_distributed_sampler": False}),
    ):
        ours = together(max_epochs=2, **options)
        ours.fit(Model(rank), loader)
        assert_alike(ours, theirs)


@on(*JOBS)
@leaving_no_group()
def test_one_rank_can_look_into_the_trainers_loaders_whose_length_is_the_shares():
    class Looks(Model):
        def on_train_batch_start(self, _batch, _index):
            assert len(self.trainer.train_dataloader) == -(-54 // (4 * hvd.size()))
            assert self.trainer.train_dataloader.batch_size == 4
            if self.trainer.is_global_zero:
                assert torch.equal(next(iter(self.trainer.val_dataloaders))[0], DATA[:5][0])

    ours = fit_together(Looks(), max_epochs=1)
    expected = ours.callback_metrics["held_out"].item()
    (again,) = ours.validate(ours.model, ours.val_dataloaders, verbose=False)
    assert again["held_out"] == pytest.approx(expected)


@on(*JOBS)
@leaving_no_group()
def test_too_little_data_divided_data_and_a_wrong_device_count_are_named():
    for count, message in (0, "the loader is empty"), (1, r"has 1 sample\(s\) for"):
        with pytest.raises(ValueError, match=message):
            together().fit(Model(), DataLoader(TensorDataset(*DATA[:count])))
    for divided in Stream(range(hvd.rank(), 54, hvd.size())), TensorDataset(*DATA[hvd.rank() :]):
        with pytest.raises(ValueError, match="use_distributed_sampler=False"):
            together().fit(Model(), DataLoader(divided, 3))
    with pytest.raises(ValueError, match=r"devices=5(.|\n)*roundel run -np 5"):
        fit_together(Model(), devices=5)
    with pytest.raises(ValueError, match="num_nodes=4, but the job is on 1 host"):
        fit_together(Model(), num_nodes=4)


@on(*JOBS)
@leaving_no_group()
def test_the_example_matches_one_process():
    example = runpy.run_path(str(launch.ROOT / "examples/lightning_digits.py"))
    options = {**QUIET, "enable_checkpointing": False, "max_epochs": 1, "precision": "64-true"}
    torch.manual_seed(hvd.rank())
    ours = example["train"](example["Classifier"](), **options)
    theirs = alone(accumulate_grad_batches=2, gradient_clip_val=1.0, **options)
    training, validation = example["digits"]()
    torch.manual_seed(0)
    loaders = DataLoader(training, 12 * hvd.size(), shuffle=True), DataLoader(validation, 50)
    theirs.fit(example["Classifier"](), *loaders)
    assert_alike(ours, theirs)
    assert ours.callback_metrics["accuracy"] > 0.7


@on(*JOBS)
@leaving_no_group()
def test_a_schedule_that_was_sized_from_the_whole_loader_is_refused():
    loader = DataLoader(DATA, 4)

    def last_rate(count_steps):
        class Annealed(Model):
            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.2)
                cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, count_steps(trainer))
                return [optimizer], [{"scheduler": cosine, "interval": "step"}]

        trainer = together(max_epochs=2)
        trainer.fit(Annealed(), loader)
        return trainer.optimizers[0].param_groups[0]["lr"]

    assert last_rate(lambda trainer: trainer.estimated_stepping_batches) == pytest.approx(0)
    with pytest.raises(ValueError, match=r"never reach its end.*estimated_stepping_batches"):
        last_rate(lambda _: 2 * len(loader))
