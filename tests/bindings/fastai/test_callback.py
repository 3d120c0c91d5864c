"""RoundelCallback, against one process with the combined batch."""

import contextlib
import copy
import io
import itertools
import os
import random
import runpy
from unittest import mock

import fastai.callback.all as callbacks
import pandas
import pytest
import torch
from fastai.data.core import DataLoaders, Datasets
from fastai.data.load import SkipItemException
from fastai.learner import Learner, Metric
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import DiceMulti, RocAucBinary, accuracy
from fastai.tabular.all import CategoryBlock, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.data import LMDataLoader
from fastai.torch_core import TensorImage
from torch import nn

import roundel.torch as hvd
from roundel.fastai import RoundelCallback
from support import launch
from support.training import assert_same_on_all_ranks, in_float64, no_warnings, shared_folder

INPUTS = torch.randn(79, 5, generator=torch.Generator().manual_seed(0))
SAMPLES = list(zip(INPUTS, (INPUTS.sum(1) > 0).long(), strict=True))
SPLITS = [*range(54)], [*range(54, 79)]


class LargestInput(Metric):
    value = -torch.inf

    def reset(self):
        self.value = -torch.inf

    def accumulate(self, learn):
        self.value = max(self.value, learn.x.max().item())


def seed(value):
    torch.manual_seed(value)
    random.seed(value)


def make_learner(batch_size=4, held_out=25, **options):
    parts = SAMPLES[:54], SAMPLES[54 : 54 + held_out]
    return Learner(
        DataLoaders.from_dsets(*parts, bs=batch_size, num_workers=0),
        nn.Sequential(nn.Sequential(nn.Linear(5, 8), nn.Tanh()), nn.Linear(8, 2)),
        nn.CrossEntropyLoss(),
        splitter=lambda model: [list(part.parameters()) for part in model],
        **{"metrics": [accuracy, RocAucBinary(), DiceMulti(), LargestInput()], **options},
    )


def compare(make, train, batch_size=4):
    seed(hvd.rank())
    together = make(batch_size).add_cb(RoundelCallback())
    with no_warnings():
        train(together)
    seed(0)
    with mock.patch.dict(os.environ, WORLD_SIZE="0"):
        alone = make(batch_size * hvd.size())
        with alone.no_bar(), alone.no_logging():
            train(alone)
    torch.testing.assert_close(together.model.state_dict(), alone.model.state_dict())
    assert_same_on_all_ranks(together.model.parameters())
    ours, theirs = (
        torch.tensor([*map(list, one.recorder.values)]).float() for one in (together, alone)
    )
    torch.testing.assert_close(ours, theirs)
    assert_same_on_all_ranks([ours])
    return together


def test_freezing_unfreezing_and_every_kind_of_metric_match_one_process():
    def train(learner):
        learner.recorder.train_metrics = True
        body = learner.model[0][0].weight
        learner.freeze()
        learner.fit(1, 0.05)
        before = body.clone()
        learner.fit(1, 0.05)
        assert torch.equal(body, before)
        learner.unfreeze()
        learner.fit_one_cycle(2, 0.05)
        assert not torch.equal(body, before)

    compare(make_learner, train)


def test_accumulation_clipping_and_a_rank_with_nothing_to_validate():
    def train(learner):
        extras = callbacks.GradientAccumulation(20), callbacks.GradientClip(0.1)
        learner.fit(3, 0.05, cbs=extras)

    compare(lambda size: make_learner(size, 1, metrics=[accuracy, LargestInput()]), train)


def test_ranks_count_by_the_sizes_of_their_batches():
    def make(batch_size):
        ends = [0, *itertools.accumulate([2, 7, 3, 5, 1, 6])]
        ends = ends[:: batch_size // 4]  # one process has the batches of all ranks in one
        batches = [[*range(*pair)] for pair in itertools.pairwise(ends)]
        learner = make_learner(metrics=accuracy)
        learner.dls.train = torch.utils.data.DataLoader(SAMPLES, batch_sampler=batches)
        return learner

    for extras in [], [callbacks.GradientAccumulation(10)]:
        compare(make, lambda learner: learner.fit(2, 0.05, cbs=extras))  # noqa: B023


def test_an_item_can_be_skipped_in_validation_but_not_in_training():
    def skip_large(item):
        if item[0][0] > 0:
            raise SkipItemException
        return item

    def make(batch_size):
        learner = make_learner(batch_size, metrics=[accuracy, RocAucBinary()])
        learner.dls.valid.after_item = skip_large
        return learner

    learner = compare(make, lambda learner: learner.fit(1, 0.05))
    learner.dls.train.after_item = lambda _item: skip_large([[1]])
    with pytest.raises(ValueError, match=r"SkipItemException.*Take such items out"):
        learner.fit(1)
    assert list(learner.dls.train) == []  # which is fastai's own loader again


def test_one_rank_shows_progress_and_saves_and_predictions_stay_local():
    with shared_folder() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        learner = make_learner(path=folder, cbs=RoundelCallback())
        history = folder / f"history{hvd.rank()}.csv"
        learner.fit(2, 0.05, cbs=[callbacks.SaveModelCallback(), callbacks.CSVLogger(history.name)])
        assert ("train_loss" in output.getvalue()) == (hvd.rank() == 0)
        assert history.exists() == (hvd.rank() == 0)
        assert len((folder / "history0.csv").read_text().splitlines()) == 3
        assert learner.validate()[1] == pytest.approx(
            accuracy(learner.model(INPUTS[54:]), INPUTS[54:].sum(1) > 0).item()
        )
        if hvd.rank() == 1:
            torch.testing.assert_close(learner.get_preds()[0], learner.model(INPUTS[54:]))

        before = [param.clone() for param in learner.model.parameters()]
        learner.lr_find(num_it=90, stop_div=False, show_plot=False, suggest_funcs=None)
        assert len(learner.recorder.lrs) == 90
        torch.testing.assert_close(list(learner.model.parameters()), before, rtol=0, atol=0)


def test_a_tabular_learner_trains_and_exports_without_roundel():
    table = pandas.DataFrame(INPUTS.numpy(), columns=list("abcde")).assign(y=INPUTS.sum(1) > 0)

    def learner_for(held_out, path):
        options = {"cont_names": list("abcde"), "y_names": "y", "y_block": CategoryBlock()}
        loaders = TabularDataLoaders.from_df(
            table, path, [Normalize], valid_idx=held_out, bs=6, **options
        )
        return tabular_learner(loaders, [8], metrics=accuracy, cbs=RoundelCallback())

    with shared_folder() as folder:
        learner = learner_for(range(20), folder)
        learner.fit(6, 0.03)
        assert learner.final_record[2] > 0.7
        assert_same_on_all_ranks(learner.model.state_dict().values())
        learner.export()
        hvd.barrier()
        assert b"roundel.fastai" not in (folder / "export.pkl").read_bytes()
        with pytest.raises(ValueError, match="Give the splitter a seed"):
            learner_for(range(20 * hvd.rank(), 20 * hvd.rank() + 20), folder).fit(1)


def test_a_language_models_streams_stay_contiguous():
    class Reader(callbacks.Callback):
        def before_train(self):
            self.rows = []

        def before_batch(self):
            if self.training:
                self.rows.append(self.x[0].tolist())

    texts = Datasets([torch.arange(97)] * 2, splits=[[0], [1]])
    loaders = texts.dataloaders(2, dl_type=LMDataLoader, seq_len=4, num_workers=0)
    reader = Reader()
    loss = lambda outputs, _targets: outputs.square().mean()  # noqa: E731
    Learner(loaders, nn.Embedding(97, 2), loss, cbs=[RoundelCallback(), reader]).fit(1)
    each = 48 // hvd.size()
    assert torch.tensor(reader.rows).view(-1).tolist() == [
        *range(hvd.rank() * each, (hvd.rank() + 1) * each)
    ]


def test_a_partial_loader_ends_its_schedule_and_normalize_is_the_same_on_all_ranks():
    images = TensorImage(INPUTS.view(-1, 1, 1, 5))
    samples = Datasets(range(79), [lambda n: images[n], lambda n: SAMPLES[n][1]], splits=SPLITS)
    normalize = Normalize(images[hvd.rank()].mean(), images[hvd.rank()].std())
    loaders = samples.partial_dataloaders(24, bs=4, after_batch=[normalize], num_workers=0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(5, 2))
    learner = Learner(loaders, model, CrossEntropyLossFlat(), cbs=RoundelCallback())
    learner.fit(2)
    assert (learner.train_iter, learner.pct_train) == (12 // hvd.size(), pytest.approx(1))
    assert_same_on_all_ranks(torch.tensor(one.tolist()) for one in (normalize.mean, normalize.std))
    learner.validate()
    assert copy.deepcopy(learner.dl).n == 25


def test_too_little_data_an_unseeded_split_and_sharding_are_named():
    with pytest.raises(ValueError, match="does not support shard=True"):
        RoundelCallback(shard=True)

    seed(hvd.rank())
    parts = torch.utils.data.random_split(SAMPLES, [54, 25])
    learner = make_learner(cbs=RoundelCallback())
    learner.dls = DataLoaders.from_dsets(*parts, bs=4, num_workers=0)
    with pytest.raises(ValueError, match="Give the splitter a seed"):
        learner.fit(1)

    learner = make_learner(cbs=RoundelCallback())
    learner.dls.train = learner.dls.train.new(SAMPLES[:1])
    with pytest.raises(ValueError, match=r"has 1 sample\(s\) for"):
        learner.fit(1)


@in_float64()
def test_the_example_matches_one_process():
    example = runpy.run_path(str(launch.ROOT / "examples/fastai_digits.py"))

    def train(learner):
        # fastai's losses work in float32, where a mean of 48 rounds unlike three means of 16.
        learner.loss_func = lambda *batch: nn.functional.cross_entropy(*batch).float()
        example["train"](learner, 1)

    learner = compare(example["make_learner"], train, 16)
    assert learner.final_record[2] > 0.8
