"""Runs one training loop twice: across the ranks, and in one process on all ranks' data."""

import contextlib
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import roundel.torch as hvd


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)
    ).double()


def batch(rank, step):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(6, 5, generator=generator, dtype=torch.float64)


def loss_of(model, rank, step):
    inputs = batch(rank, step)
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


class Distributed:
    wrap = staticmethod(hvd.DistributedOptimizer)

    def loss(self, of_rank):
        """What to call backward() on. `of_rank` may give None for a rank that has no loss."""
        return of_rank(hvd.rank())

    def batches(self, counts):
        """The steps to take, where rank r has data for counts[r] of them."""
        return range(counts[hvd.rank()])

    join = staticmethod(hvd.join)


class Alone:
    """The oracle: plain PyTorch, minimising the mean of the ranks' losses."""

    def __init__(self):
        self._divisor = hvd.size()

    def wrap(self, optimizer, *_names, op=hvd.Average, **_options):
        self._divisor = hvd.size() if op == hvd.Average else 1
        optimizer.no_sync = optimizer.skip_synchronize = contextlib.nullcontext
        optimizer.synchronize = optimizer.set_backward_passes_per_step = lambda *_: None
        return optimizer

    def loss(self, of_rank):
        losses = [of_rank(rank) for rank in range(hvd.size())]
        return sum(loss for loss in losses if loss is not None) / self._divisor

    def batches(self, counts):
        return range(max(counts[: hvd.size()]))

    def join(self):
        pass


def assert_same_on_all_ranks(tensors):
    for tensor in tensors:
        bits = tensor.detach().contiguous().view(1, -1).view(torch.uint8)
        assert (hvd.allgather(bits) == bits).all(), "the ranks' weights differ"


@contextlib.contextmanager
def shared_folder():
    folder = hvd.broadcast_object(tempfile.mkdtemp() if hvd.rank() == 0 else None)
    yield Path(folder)
    hvd.barrier()
    if hvd.rank() == 0:
        shutil.rmtree(folder)


@contextlib.contextmanager
def in_float64():
    """In float32, optimizers magnify rounding until it hides real errors."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def torch_distributed():
    torch.distributed.init_process_group("roundel", "roundel://")
    yield
    torch.distributed.destroy_process_group()


def raises(message):
    return pytest.raises(hvd.HorovodInternalError, match=message)


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def compare(train, expect=no_warnings, **tolerances):
    """`train(world)` returns a model, whose weights must come out the same in both worlds."""
    with expect():
        weights = list(train(Distributed()).parameters())
    torch.testing.assert_close(weights, list(train(Alone()).parameters()), **tolerances)
    assert_same_on_all_ranks(weights)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.01)


def backward(world, model, step):
    world.loss(lambda rank: loss_of(model, rank, step)).backward()


def run_steps(world, model, optimizer, steps=range(4)):
    for step in steps:
        optimizer.zero_grad()
        backward(world, model, step)
        optimizer.step()
    return model


def make_scaler():
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler("cpu")
    return None  # before PyTorch 2.3 it works on GPUs only


def tokens(rank, step):
    return torch.randint(20, [6], generator=torch.Generator().manual_seed(1000 * step + rank))


def adasum(tensors):
    """The oracle: the formula, on whole tensors, up a binary tree."""
    if len(tensors) == 1:
        return tensors[0]
    left = 1 << (len(tensors) - 1).bit_length() - 1
    a, b = adasum(tensors[:left]).double(), adasum(tensors[left:]).double()
    terms = [(1 - (a * b).sum() / (2 * v.square().sum())) * v if v.any() else v for v in (a, b)]
    return sum(terms).to(tensors[0].dtype)
