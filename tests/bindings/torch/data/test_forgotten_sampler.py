"""The warning for a job in which every rank reads all of the data, and the jobs that get none."""

import gc
import itertools
import warnings
from pathlib import Path

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

import roundel.torch as hvd
from roundel import _session
from support.heap import thawed_afterwards
from support.ranks import ONE, THREE, on
from support.training import make_model, sgd

INPUTS = torch.randn(144, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
DATA = TensorDataset(INPUTS)


def warnings_from(make_batches, seed, reads_batches=True):
    """How many the whole job gets, in two epochs."""
    _session.current.warnings_given.clear()
    model = make_model()
    optimizer = hvd.DistributedOptimizer(sgd(model), root_rank=0)
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            for (batch,) in make_batches():
                optimizer.zero_grad()
                model(batch if reads_batches else INPUTS).square().mean().backward()
                optimizer.step()
    assert all("hvd.prepare(loader)" in str(one.message) for one in caught)
    assert all(one.filename == __file__ for one in caught)
    return sum(hvd.allgather_object(len(caught)))


def shuffled(data, **options):
    return DataLoader(data, 6, shuffle=True, **options)


@on(ONE, THREE)
@thawed_afterwards()
def test_a_plain_loader_gets_one_warning_if_the_ranks_take_the_same_batches():
    peek = iter(DataLoader(range(9)))
    next(peek)
    for loader in shuffled(DATA), DataLoader(DATA, 6), shuffled(Subset(DATA, range(30))):
        assert warnings_from(loader.__iter__, 0) == (hvd.size() > 1)
    assert warnings_from(DataLoader(DATA, 6).__iter__, hvd.rank()) == (hvd.size() > 1)
    assert warnings_from(shuffled(DATA, num_workers=1).__iter__, 0) == (hvd.size() > 1)
    assert warnings_from(shuffled(DATA).__iter__, hvd.rank()) == 0

    def frozen():
        batches = iter(shuffled(DATA))
        gc.freeze()
        return batches

    assert warnings_from(frozen, 0) == (hvd.size() > 1)


class AsksForItsRank(Dataset):
    def __init__(self):
        self.inputs, self.names = INPUTS, list(range(48))

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return (self.inputs[index * hvd.size() + hvd.rank()],)


class Listed(Dataset):
    def __init__(self, names):
        self.names, self.broken = names, Unreadable([1])

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return (torch.randn(5, dtype=torch.float64),)


class Unreadable(list):
    def __getitem__(self, index):
        raise OSError("closed")


@on(THREE)
def test_a_script_that_shards_gets_none():
    rank, size = hvd.rank(), hvd.size()
    own = range(rank, len(DATA), size)
    peek = iter(shuffled(DATA))
    next(peek)
    for seed in 0, rank:
        for make_batches in (
            lambda: hvd.prepare(shuffled(DATA)),
            lambda: DataLoader(DATA, 6, sampler=DistributedSampler(DATA, size, rank)),
            lambda: DataLoader(DATA, 6, sampler=SubsetRandomSampler(own)),
            lambda: shuffled(Subset(DATA, own)),
            lambda: shuffled(TensorDataset(INPUTS.chunk(size)[rank])),
            lambda: shuffled(AsksForItsRank()),
            lambda: shuffled(Listed([Path(f"part{rank}/{n}.npy") for n in range(18)])),
            lambda: itertools.islice(shuffled(DATA), rank, None, size),
            lambda: ([batch] for batch in INPUTS[rank::size].split(6)),
        ):
            assert warnings_from(make_batches, seed) == 0
    assert warnings_from(lambda: ([x.chunk(size)[rank]] for (x,) in shuffled(DATA)), 0) == 0
    assert warnings_from(lambda: shuffled(Subset(DATA, own)), 0, reads_batches=False) == 0  # a GAN


@on(THREE)
def test_a_loop_that_slices_each_batch_gets_none_even_if_the_orders_differ():
    def share_of(batch):
        return batch[hvd.rank() :: hvd.size()]

    _session.current.warnings_given.clear()
    model = make_model()
    optimizer = hvd.DistributedOptimizer(sgd(model), root_rank=0)
    torch.manual_seed(hvd.rank())
    for (batch,) in shuffled(DATA):
        model(share_of(batch)).mean().backward()
        optimizer.step()
    assert not _session.current.warnings_given
