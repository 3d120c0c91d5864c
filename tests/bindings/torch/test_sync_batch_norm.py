"""SyncBatchNorm against PyTorch's own layers on all ranks' batches together."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from support.ranks import ONE, THREE, on
from support.training import Distributed, compare, sgd

JOBS = ONE, THREE
convert = hvd.SyncBatchNorm.convert_sync_batchnorm


def images(rank, step, rows=(4, 1, 2)):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randn(rows[rank], 2, 3, 3, generator=generator, dtype=torch.float64) * 3 + rank


def make_model(**options):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3, **options), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.BatchNorm1d(12, **options), nn.Linear(12, 1)).double()


@on(*JOBS)
def test_training_matches_one_process_on_batches_of_any_size():
    def train(world, options, rows):
        model = make_model(**options)
        optimizer = world.wrap(sgd(model))
        is_distributed = isinstance(world, Distributed)
        ranks = [hvd.rank()] if is_distributed else range(hvd.size())
        if is_distributed:
            assert convert(model) is model
        for step in range(3):
            optimizer.zero_grad()
            inputs = torch.cat([images(rank, step, rows) for rank in ranks]).requires_grad_()
            loss = model(inputs).sin().sum()
            (slope,) = torch.autograd.grad(loss, inputs, create_graph=True)
            ((loss + slope.square().sum()) / len(ranks)).backward()
            optimizer.step()
        model.eval()
        outcomes.append([*model.buffers(), model(torch.cat([images(0, 9)] * len(ranks)))[:4]])
        return model

    for options, rows in (
        ({}, (4, 1, 2)),
        ({"momentum": None, "affine": False}, (3, 0, 2)),
        ({"track_running_stats": False, "eps": 0.1}, (2, 2, 2)),
    ):
        outcomes = []
        compare(functools.partial(train, options=options, rows=rows))
        torch.testing.assert_close(*outcomes)


@on(*JOBS)
def test_half_types_large_means_and_channels_last():
    for dtype, offset in (torch.float32, 100), (torch.bfloat16, 0):
        batches = [(images(rank, 0) + offset).to(dtype) for rank in range(hvd.size())]
        expected = nn.BatchNorm2d(2).double()(torch.cat(batches).double())
        own = batches[hvd.rank()].to(memory_format=torch.channels_last)
        output = hvd.SyncBatchNorm(2)(own)
        assert (output.dtype, output.stride()) == (dtype, own.stride())
        mine = expected.split(list(map(len, batches)))[hvd.rank()]
        torch.testing.assert_close(output.double(), mine, rtol=0, atol=2e-5 if offset else 2e-2)


@on(THREE)
def test_a_process_set_and_a_rank_that_has_joined():
    pair = hvd.add_process_set([1, 2])
    expected = nn.BatchNorm2d(2).double()
    expected(torch.cat([images(1, 0), images(2, 0)]))
    for process_set in pair, hvd.global_process_set:
        layer = hvd.SyncBatchNorm(2, process_set=process_set).double()
        if hvd.rank() != 0:
            layer(images(hvd.rank(), 0).requires_grad_()).sum().backward()
            torch.testing.assert_close(layer.state_dict(), expected.state_dict())
    hvd.join()
    hvd.remove_process_set(pair)


@on(THREE)
def test_converting_keeps_tensors_modes_and_sharing():
    model = make_model()
    model[1].eval()
    model.append(model[4])
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    keys = list(model.state_dict())
    convert(convert(model))
    assert list(map(id, tensors)) == [*map(id, model.parameters()), *map(id, model.buffers())]
    assert list(model.state_dict()) == keys
    assert [type(model[1]), type(model[4])] == [hvd.SyncBatchNorm] * 2
    assert (model[1].training, model[4].training, model[6]) == (False, True, model[4])
    for twin in copy.deepcopy(model[4]), pickle.loads(pickle.dumps(model[4])):
        assert twin(torch.full([1, 12], hvd.rank() - 1.0).double()).sign().eq(hvd.rank() - 1).all()


@on(THREE)
def test_what_it_refuses():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, inputs):
            return super().forward(inputs).relu()

    with pytest.raises(TypeError, match=r"WithActivation is a batch norm with a forward\(\)"):
        convert(nn.Sequential(WithActivation(2)))
    with pytest.raises(ValueError, match="run one forward pass"):
        convert(nn.LazyBatchNorm1d())
    for shape in [2], [4, 3]:
        with pytest.raises(ValueError, match=r"expected an input of shape \[batch, 2, \.\.\.\]"):
            hvd.SyncBatchNorm(2)(torch.ones(shape))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        hvd.SyncBatchNorm(2)(torch.ones(int(hvd.rank() == 1), 2))
