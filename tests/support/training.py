"""Runs one training loop twice: across the ranks, and in one process on all ranks' data."""

import contextlib
import warnings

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


class Alone:
    """The oracle: plain PyTorch, minimising the mean of the ranks' losses."""

    def __init__(self):
        self._divisor = hvd.size()

    def wrap(self, optimizer, *_names, op=hvd.Average, **_options):
        self._divisor = hvd.size() if op == hvd.Average else 1
        return optimizer

    def loss(self, of_rank):
        losses = [of_rank(rank) for rank in range(hvd.size())]
        return sum(loss for loss in losses if loss is not None) / self._divisor


def assert_same_on_all_ranks(tensors):
    for tensor in tensors:
        bits = tensor.detach().contiguous().view(1, -1).view(torch.uint8)
        assert (hvd.allgather(bits) == bits).all(), "the ranks' weights differ"


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def compare(train, expect=no_warnings):
    """`train(world)` returns a model, whose weights must come out the same in both worlds."""
    with expect():
        weights = list(train(Distributed()).parameters())
    torch.testing.assert_close(weights, list(train(Alone()).parameters()))
    assert_same_on_all_ranks(weights)
