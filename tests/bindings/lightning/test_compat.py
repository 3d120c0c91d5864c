"""What Roundel relies on in each private name of Lightning and TorchMetrics."""

import os
import signal
from unittest import mock

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader

from roundel._compat import lightning as compat
from support.lightning import DATA, Model, alone

VALUES = torch.arange(4.0)


def spy_on(method):
    return mock.patch.object(*method, wraps=getattr(*method))


class Logs(lightning.LightningModule):
    def __init__(self, afterwards=lambda _trainer: None):
        super().__init__()
        self.afterwards, self.total = afterwards, torchmetrics.SumMetric()

    def validation_step(self, x, _index, dataloader_idx=0):
        self.total(x)
        self.log("x", x.mean(), on_step=True, on_epoch=True)
        self.log("total", self.total)
        self.afterwards(self.trainer)

    def predict_step(self, x):
        return x


@pytest.mark.parametrize("is_wanted", [False, True])
def test_the_trainers_options_can_be_read(is_wanted):
    options = {"sync_batchnorm": is_wanted, "use_distributed_sampler": not is_wanted}
    trainer = Trainer(accelerator="cpu", strategy="ddp", logger=False, **options)
    assert compat.wants_sync_batch_norm(trainer.strategy) is is_wanted
    assert compat.wants_sharding(trainer) is not is_wanted


def test_the_loop_runs_after_lightning_has_taken_the_signals():
    trainer, before = alone(), signal.getsignal(signal.SIGTERM)
    with mock.patch.object(*compat.run_of(trainer), lambda: signal.getsignal(signal.SIGTERM)):
        assert trainer.predict(Logs(), DataLoader(VALUES)) is not before
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_loop_goes_through_another_loader_than_it_was_given_and_shows_a_third():
    trainer, given, used = alone(), DataLoader(VALUES), DataLoader(VALUES[:1])
    assert compat.loaders_of(trainer.predict_loop) == []
    with mock.patch.object(*compat.sampler_injection(trainer), return_value=used) as injection:
        assert trainer.predict(Logs(), given) == [0]
    injection.assert_called_once_with(given, shuffle=False, mode=RunningStage.PREDICTING)
    compat.show_loaders(trainer.predict_loop, ["shown"])
    assert (trainer.predict_dataloaders, compat.loaders_of(trainer.predict_loop)) == (
        "shown",
        [used],
    )
    compat.forget_loaders(trainer.predict_loop)
    assert trainer.predict_dataloaders is None


def test_loaders_for_prediction_note_their_indices():
    loader = compat.for_prediction(DataLoader(VALUES, 2, drop_last=True), [3, 1, 0])
    assert [batch.tolist() for batch in loader] == [[3, 1], [0]]
    assert loader.batch_sampler.seen_batch_indices == [[3, 1], [0]]
    batches = compat.noting_indices(torch.utils.data.BatchSampler([2], 1, False))
    assert type(batches) is type(loader.batch_sampler)
    assert list(batches) == [[2]]


def test_workers_are_seeded_by_rank_if_the_program_has_asked():
    loader = DataLoader(VALUES)
    compat.seed_workers(loader, 5)
    assert loader.worker_init_fn is None
    with mock.patch.dict(os.environ, PL_SEED_WORKERS="1"):
        compat.seed_workers(loader, 5)
    assert loader.worker_init_fn.keywords == {"rank": 5}


def test_a_step_that_is_sat_out_counts_like_any_other():
    def progress(run, loop_name, sits_out):
        trainer = alone()
        loop = getattr(trainer, loop_name)
        step = getattr(*compat.step_of(loop))

        def maybe(batch, index, loader, iterator):
            if index in sits_out:
                compat.sit_out_step(loop, loader)
            else:
                step(batch, index, loader, iterator)

        with mock.patch.object(*compat.step_of(loop), maybe):
            return getattr(trainer, run)(Logs(), DataLoader(VALUES)), loop.state_dict()

    results, state = progress("validate", "validate_loop", [0, 3])
    assert results == [{"x_epoch": 1.5, "total": 3}]
    assert state == progress("validate", "validate_loop", [])[1]
    results, state = progress("predict", "predict_loop", [0, 3])
    assert results == [1, 2]
    assert state == progress("predict", "predict_loop", [])[1]


def test_entries_can_be_found_made_and_given_other_values():
    def change(trainer):
        results = compat.current_results(trainer)
        assert results is compat.results_of(trainer.validate_loop)
        key = compat.key_of(results, "validation_step", "x", True)
        assert compat.step_value_of(results[key]) == 2
        results[key] = compat.new_entry(results[key].meta, None)
        compat.show_values(results[key], torch.tensor(8.0), torch.tensor(9.0))
        assert 8 in results.metrics(on_step=True)["log"].values()
        key = compat.key_of(results, "validation_step", "total", True)
        (other := torchmetrics.SumMetric()).update(5)
        results[key] = compat.new_entry(results[key].meta, other)
        compat.show_values(results[key], None, None)

    for loaders in [DataLoader(VALUES[2:3])], [DataLoader(VALUES[2:3])] * 2:
        results = alone().validate(Logs(change), loaders, verbose=False)
        assert [list(one.values()) for one in results] == [[9, 5]] * len(loaders)


def test_entries_are_read_after_each_batch_and_epoch_and_computed_only_between_epochs():
    def compute(trainer, module, *_args):
        with spy_on((module.total, "compute")) as spy:
            module.log("again", module.total)
            compat.compute_epoch_values(trainer)
        calls.append(spy.call_count)

    calls = []
    hooks = LambdaCallback(on_validation_batch_end=compute, on_validation_epoch_end=compute)
    trainer = alone(callbacks=hooks)
    after_batch, after_epoch = compat.log_readers(trainer)
    with spy_on(after_batch) as batches, spy_on(after_epoch) as epochs:
        trainer.validate(Logs(), DataLoader(VALUES, 2), verbose=False)
    assert (batches.call_count, epochs.call_count, calls) == (2, 1, [0, 0, 1])


def test_checkpoints_for_a_requeue_are_numbered_and_can_be_resumed_late(tmp_path):
    class Stateful(DataLoader):
        def state_dict(self):
            return {"place": 3}

        def load_state_dict(self, state):
            pass

    seen = []
    watch = LambdaCallback(
        on_train_batch_end=lambda one, *_: seen.append(compat.is_accumulating(one))
    )
    options = {"default_root_dir": tmp_path, "max_epochs": 1, "accumulate_grad_batches": 2}
    first = alone(callbacks=watch, **options)
    first.fit(Model(), Stateful(DATA, 18))
    assert seen == [True, False, False]
    assert compat.last_requeue_checkpoint(first) is None
    for _ in range(2):
        first.save_checkpoint(path := compat.next_requeue_checkpoint(first))
    assert compat.last_requeue_checkpoint(first) == path == str(tmp_path / "hpc_ckpt_2.ckpt")
    checkpoint = torch.load(path)
    assert [compat.pop_loader_states(checkpoint) for _ in range(2)] == [[{"place": 3}], []]

    second = alone(**options)
    stock = second.strategy.setup
    second.strategy.setup = lambda one: (compat.resume_from(one, path), stock(one))
    second.fit(Model(seed=7), Stateful(DATA, 18))
    assert second.global_step == 2
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())
