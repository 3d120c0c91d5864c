"""What Roundel relies on in each private name of fastai."""

import tempfile
from unittest import mock

import torch
from fastai.callback.schedule import LRFinder
from fastai.data.core import DataLoaders
from fastai.learner import AvgLoss, Learner
from fastai.metrics import mae

from roundel._compat import fastai as compat


def make_learner(**options):
    data = [(torch.ones(1), torch.ones(1))] * 2
    loaders = DataLoaders.from_dsets(data, data, bs=2)
    return Learner(loaders, torch.nn.Linear(1, 1), torch.nn.MSELoss(), **options)


def test_a_recorder_lists_the_metrics_of_each_kind_of_pass():
    learn = make_learner(metrics=mae)
    assert isinstance(learn.recorder.loss, AvgLoss)
    assert list(compat.validation_metrics(learn.recorder)) == [learn.recorder.loss, *learn.metrics]
    assert list(compat.training_metrics(learn.recorder)) == []
    learn.recorder.train_metrics = True
    assert list(compat.training_metrics(learn.recorder)) == list(learn.metrics)


def test_the_device_of_the_loaders_can_be_set_alone():
    loaders = make_learner().dls
    compat.set_device(loaders, "elsewhere")
    assert loaders.device == "elsewhere"
    assert loaders.train.device != "elsewhere"


def test_the_rate_finder_saves_the_weights_under_this_name():
    with tempfile.TemporaryDirectory() as folder:
        finder = LRFinder()
        finder.learn = make_learner(path=folder)
        with mock.patch.object(Learner, "save") as save:
            finder.before_fit()
        finder.tmp_d.cleanup()
    save.assert_called_once_with(f"{finder.tmp_p}/{compat.LR_FINDER_FILE}")
