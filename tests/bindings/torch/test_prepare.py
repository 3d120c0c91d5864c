"""prepare() and the helpers for evaluation, against plain loaders in one process."""

import collections
import copy
import dataclasses
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import roundel.torch as hvd
from roundel.torch._data.dealing import Dealer
from roundel.torch._data.moving import moved
from support import launch
from support.ranks import ONE, THREE, TWO, TWO_HOSTS, on
from support.training import assert_same_on_all_ranks, make_model, no_warnings, sgd


def epoch_of(loader):
    """Each rank's batches, as lists."""
    return hvd.allgather_object([torch.as_tensor(batch).view(-1).tolist() for batch in loader])


def rounds_of(loader):
    """All ranks' batches of each step, joined. It fails unless they take the same steps."""
    return [[*itertools.chain(*step)] for step in zip(*epoch_of(loader), strict=True)]


def flat(lists):
    return [*itertools.chain(*lists)]


class Stream(IterableDataset):
    def __init__(self, count, shuffles=False):
        self.count, self.shuffles = count, shuffles

    def __iter__(self):
        worker = get_worker_info()
        items = list(
            range(worker.id, self.count, worker.num_workers) if worker else range(self.count)
        )
        while items:  # a draw for each item, between which the program draws too
            yield items.pop(random.randrange(len(items)) if self.shuffles else 0)


class Unseeded(Sampler):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.count))


class ByEpoch(Unseeded):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(np.arange(self.count), -self.epoch))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.integers(0, 60), st.integers(1, 7), st.integers(1, 6), *[st.booleans()] * 3)
def test_dealing_keeps_its_promises(count, size, batch_size, is_training, drops, is_contiguous):
    dealers = [Dealer(r, size, batch_size, is_training, drops, is_contiguous) for r in range(size)]
    shares = [list(dealer.deal(range(count))) for dealer in dealers]
    dealt = flat(flat(shares))
    assert [dealer.steps(count) for dealer in dealers] == list(map(len, shares))
    assert all(1 <= len(batch) <= batch_size for batch in flat(shares))
    if is_training:
        assert len(set(map(len, shares))) == 1
    if not (is_training and drops):
        assert set(dealt) == set(range(count))
    if not is_training or count % (size * batch_size if drops or is_contiguous else size) == 0:
        assert sorted(dealt) == list(range(count))
    if is_contiguous:
        assert all(set(np.diff(flat(share))) <= {1} for share in shares)
    elif is_training:
        assert len(dealt) - count < size


@on(ONE, TWO, THREE, TWO_HOSTS)
def test_one_line_gives_the_weights_of_one_process_with_the_combined_batch():
    inputs = torch.randn(42, 5, generator=torch.Generator().manual_seed(1), dtype=torch.float64)

    def train(seed, batch_size, prepare):
        model = make_model(seed)
        optimizer = sgd(model)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        loader = DataLoader(TensorDataset(inputs), batch_size, shuffle=True)
        returned = prepare(model, optimizer, loader, schedule)
        assert (returned[0], returned[1], returned[3]) == (model, optimizer, schedule)
        for _ in range(3):
            for (batch,) in returned[2]:
                optimizer.zero_grad()
                (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
                optimizer.step()
            schedule.step()
        return model

    with no_warnings():
        model = train(hvd.rank(), 4, hvd.prepare)
    expected = train(0, 4 * hvd.size(), lambda *objects: objects)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert_same_on_all_ranks(model.parameters())


@on(TWO)
def test_it_shares_buffers_state_and_parameters_outside_the_model():
    model = nn.Linear(2, 2)
    model.register_buffer("unsaved", torch.tensor(hvd.rank()), persistent=False)
    scale = nn.Parameter(torch.tensor(1.0 + hvd.rank()))
    optimizer = torch.optim.Adam([*model.parameters(), scale], lr=0.1 * (1 + hvd.rank()))
    hvd.prepare(model, optimizer, backward_passes_per_step=3)
    assert (model.unsaved, scale, optimizer.param_groups[0]["lr"]) == (0, 1, 0.1)
    assert optimizer.backward_passes_per_step == 3
    assert hvd.prepare(optimizer) is optimizer


@on(THREE)
def test_the_loader_keeps_its_class_workers_collate_function_and_batch_size():
    class Mine(DataLoader):
        def __init__(self, count):
            super().__init__(range(count), 4, True, num_workers=1, collate_fn=self.join)
            self.persistent = "mine"

        @staticmethod
        def join(samples):
            assert get_worker_info() is not None
            return [sample + 100 for sample in samples]

    original = Mine(25)
    loader = hvd.prepare(original)
    assert isinstance(loader, Mine)
    assert (loader.batch_size, loader.num_workers, loader.persistent) == (4, 1, "mine")
    assert (len(loader), len(original), loader.dataset) == (3, 7, range(25))
    first, second = rounds_of(loader), rounds_of(loader)
    assert list(map(len, first)) == [12, 12, 3]
    assert set(flat(first)) == set(flat(second)) == set(range(100, 125))
    assert first != second

    plain = hvd.prepare(DataLoader(range(7), 2))
    assert len(pickle.loads(pickle.dumps(plain))) == 2
    hvd.Checkpoint("unused", loader=plain)
    assert rounds_of(pickle.loads(pickle.dumps(plain))) == [[0, 1, 2, 3, 4, 5], [6, 6, 6]]
    assert rounds_of(hvd.prepare(DataLoader(range(11), 2, drop_last=True))) == [[0, 1, 2, 3, 4, 5]]


@on(THREE)
def test_custom_samplers_are_shared_out_whatever_they_draw_from():
    data = torch.arange(12)
    for options in (
        {"sampler": Unseeded(12), "batch_size": 2},
        {"sampler": Unseeded(12), "batch_size": None},
        {"sampler": BatchSampler(Unseeded(12), 3, False), "batch_size": None},
        {"sampler": WeightedRandomSampler(range(1, 13), 12, replacement=False)},
        {"batch_sampler": torch.randperm(12).split([1, 3, 2, 2, 1, 3])},
    ):
        loader = hvd.prepare(DataLoader(data, **options))
        rounds = rounds_of(loader)
        assert (sorted(flat(rounds)), len(rounds)) == (list(range(12)), len(loader)), options

    whole = hvd.prepare(DataLoader(data, batch_sampler=[[0], [1, 2], [3], [4, 5]]))
    assert epoch_of(whole) == [[[0], [4, 5]], [[1, 2], [4, 5]], [[3], [4, 5]]]
    endless = hvd.prepare(DataLoader(data, sampler=itertools.cycle(range(12))))
    assert rounds_of(itertools.islice(endless, 2)) == [[0, 1, 2], [3, 4, 5]]


@on(TWO)
def test_set_epoch_is_called_unless_the_program_does():
    loader = hvd.prepare(DataLoader(range(4), 2, sampler=ByEpoch(4)))
    assert [rounds_of(loader)[0][0] for _ in range(3)] == [0, 1, 2]
    loader.sampler.set_epoch(1)
    assert [rounds_of(loader)[0][0] for _ in range(2)] == [1, 2]

    loader = hvd.prepare(DataLoader(range(4), 2, sampler=ByEpoch(4)), evaluation=True)
    assert rounds_of(loader) == rounds_of(loader)

    sampler = DistributedSampler(range(20), hvd.size(), hvd.rank())
    expected = copy.copy(sampler)
    loader = hvd.prepare(DataLoader(range(20), 10, sampler=sampler))
    for epoch in range(2):
        expected.set_epoch(epoch)
        assert [batch.tolist() for batch in loader] == [list(expected)]


@on(THREE)
def test_iterable_data_sets_are_shared_out_in_equal_steps():
    assert rounds_of(hvd.prepare(DataLoader(Stream(8), 2))) == [[0, 1, 2, 3, 4, 5], [6, 7, 6]]
    assert rounds_of(hvd.prepare(DataLoader(Stream(8), 2, drop_last=True))) == [[0, 1, 2, 3, 4, 5]]
    assert rounds_of(hvd.prepare(DataLoader(Stream(4), None))) == [[0, 1, 2], [3, 3, 3]]

    def masking(samples):
        random.sample(range(99), sum(samples))
        return samples

    for workers in 0, 2:
        random.seed(hvd.rank())
        stream = Stream(24, shuffles=True)
        loader = hvd.prepare(DataLoader(stream, 2, num_workers=workers, collate_fn=masking))
        noisy = (batch for batch in loader if random.sample(range(9), 1 + hvd.rank()))
        first, second = flat(rounds_of(noisy)), flat(rounds_of(loader))
        assert sorted(first) == sorted(second) == list(range(24))
        assert first != second

    class Diverging(IterableDataset):
        def __iter__(self):
            return iter([*range(9), *range(hvd.rank(), hvd.rank() + 9)])

    with pytest.raises(ValueError, match="gives ranks 0 and 1 different samples"):
        list(hvd.prepare(DataLoader(Diverging())))


class Transformed(Dataset):
    def __init__(self, inner):
        self.inner, self.device = inner, f"cuda:{hvd.rank()}"

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class ByHand(Unseeded):
    def __iter__(self):
        return iter(range(hvd.rank(), self.count * hvd.size(), hvd.size()))


class Augmented(Transformed):
    """With a generator of its own, which no seed reaches, and often no effect."""

    def __getitem__(self, index):
        return self.inner[index] + (random.SystemRandom().random() < 0.5), torch.rand(1)


class Guarded(Dataset):
    """Its rows are far too large to copy, and only a worker may open it."""

    def __init__(self, fill):
        self.volumes = np.broadcast_to(np.float32(fill), (40, 1 << 17, 1 << 17))

    def __len__(self):
        return len(self.volumes)

    def __getitem__(self, index):
        assert get_worker_info() is not None
        return self.volumes[index]


@on(TWO, THREE)
def test_data_that_the_ranks_have_divided_is_not_divided_again():
    rank, size = hvd.rank(), hvd.size()
    data, own = torch.arange(120), range(rank, 120, size)
    by_name = {str(number): number + rank for number in range(6)}
    for dataset, options in (
        (TensorDataset(data[own]), {}),
        (Transformed(Subset(data, own)), {}),
        (Transformed(data[own]), {"num_workers": 1}),
        (Guarded(rank), {"num_workers": 1}),
        (by_name, {"sampler": [*by_name]}),
        (data[own], {"sampler": DistributedSampler(own, size, rank)}),
        (data, {"sampler": own}),
        (data, {"sampler": ByHand(120 // size)}),
        (data[: 3 * size], {"sampler": ByHand(3)}),
        (data, {"sampler": Unseeded(4 + rank)}),
    ):
        with pytest.raises(ValueError, match=r'different.* split="own"'):
            list(hvd.prepare(DataLoader(dataset, **options)))

    items = list(range(12))
    loader = hvd.prepare(DataLoader(items, 2))
    list(loader)
    random.Random(rank).shuffle(items)
    with pytest.raises(ValueError, match="load different samples"):
        list(loader)


@on(TWO)
def test_data_that_is_the_same_is_not_taken_for_divided():
    data = torch.arange(40)
    with no_warnings():
        hvd.prepare(DataLoader(Guarded(1), num_workers=1))
        list(hvd.prepare(DataLoader(Transformed([f"/disk{hvd.rank()}/{n}.png" for n in data]), 9)))
        list(
            hvd.prepare(DataLoader(data, sampler=np.random.default_rng().permutation(40).tolist()))
        )
        list(hvd.prepare(DataLoader(data * (1 + 1e-7 * hvd.rank()))))
        list(hvd.prepare(DataLoader(torch.full([4], torch.nan))))
        for _ in range(5):
            list(hvd.prepare(DataLoader(Augmented(data), 9)))


@on(TWO)
def test_a_sampler_whose_shards_make_no_whole_is_refused():
    data, rank = range(24), hvd.rank()
    for message, sampler in (
        ("made for 4 ranks", DistributedSampler(data, 4, rank)),
        (r"given the ranks \[0, 0\]", DistributedSampler(data, 2, 0)),
        (r"given the seeds \[0, 1\]", DistributedSampler(data, 2, rank, seed=rank)),
    ):
        with pytest.raises(ValueError, match=message):
            hvd.prepare(DataLoader(data, sampler=sampler))
    with pytest.raises(ValueError, match="made for 4 ranks"):
        hvd.prepare(DataLoader(data, sampler=DistributedSampler(data, 4, rank)), evaluation=True)


@on(TWO)
def test_a_loader_that_has_started_its_sampler_already_is_refused():
    class Everlasting(DataLoader):
        def __init__(self):
            super().__init__(range(8))
            self.batches = super().__iter__()

        def __iter__(self):
            yield from self.batches

    with pytest.raises(TypeError, match="Everlasting does not start its sampler"):
        list(hvd.prepare(Everlasting()))


def test_a_rank_that_evaluates_alone_is_told_so():
    program = (
        "import torch, roundel.torch as hvd; loader = torch.utils.data.DataLoader(range(9));"
        "training, validation = hvd.prepare(loader), hvd.prepare(loader, evaluation=True);"
        "print(list(training if hvd.rank() else validation))"
    )
    finished = launch.run(launch.python_on(2, "-c", program), {"ROUNDEL_DEADLOCK_SECONDS": "1"})
    assert finished.returncode != 0
    assert "a pass over prepared loader" in finished.stdout, finished.stdout


@on(THREE)
def test_data_that_each_rank_has_its_part_of_is_only_kept_in_step():
    counts = 3, 1, 2
    for data in Stream(counts[hvd.rank()]), range(counts[hvd.rank()]):
        with pytest.raises(ValueError, match=r'ranks 0 and 1 .*different.* split="own"'):
            list(hvd.prepare(DataLoader(data)))
        assert rounds_of(hvd.prepare(DataLoader(data), split="own")) == [
            [0] * 3,
            [1, 0, 1],
            [2, 0, 0],
        ]
        assert rounds_of(hvd.prepare(DataLoader(data, drop_last=True), split="own")) == [[0] * 3]
        for_tests = hvd.prepare(DataLoader(data), split="own", evaluation=True)
        assert tuple(map(len, epoch_of(for_tests))) == counts
    assert len(hvd.prepare(DataLoader(data), split="own")) == 3
    with pytest.raises(ValueError, match="empty on 1 of 3 ranks"):
        list(hvd.prepare(DataLoader(Stream(hvd.rank())), split="own"))


@on(THREE)
def test_contiguous_runs_have_no_seam():
    loader = DataLoader(range(14), 2)
    runs = epoch_of(hvd.prepare(loader, split="contiguous"))
    assert list(map(flat, runs)) == [[*range(0, 6)], [*range(4, 10)], [*range(8, 14)]]
    runs = epoch_of(hvd.prepare(loader, split="contiguous", evaluation=True))
    assert list(map(flat, runs)) == [[*range(0, 6)], [*range(6, 10)], [*range(10, 14)]]


@on(ONE, TWO, THREE)
def test_evaluation_gives_exactly_the_accuracy_of_one_process():
    def accuracy(loader):
        batches = list(loader)
        return sum(int((batch % 3 == 0).sum()) for batch in batches), sum(map(len, batches))

    for count, batch_size, drops in itertools.product((2, 5, 23), (1, 2, 8), (False, True)):
        if drops and count < batch_size:
            continue
        sampler = DistributedSampler(range(count), hvd.size(), hvd.rank(), shuffle=False)
        options = {"batch_size": batch_size, "drop_last": drops}
        right, seen = accuracy(DataLoader(range(count), **options))
        for data, more in (
            (range(count), {}),
            (Stream(count), {}),
            (range(count), {"sampler": sampler}),
        ):
            loader = hvd.prepare(DataLoader(data, **options, **more), evaluation=True)
            assert hvd.average_metric(*accuracy(loader)) == right / seen
            assert sorted(flat(flat(epoch_of(loader)))) == list(range(seen))


@on(TWO)
def test_a_sampler_that_pads_is_taken_out_or_refused():
    def samples(data, split="interleaved", **options):
        loader = hvd.prepare(DataLoader(data, **options), evaluation=True, split=split)
        return sorted(flat(flat(epoch_of(loader))))

    five = DistributedSampler(range(5), 2, hvd.rank())
    assert samples(range(5), batch_sampler=BatchSampler(five, 2, False)) == [*range(5)]
    assert samples(range(5), "own", sampler=five) == [*range(5)]
    assert samples(range(9), sampler=five) == [*range(5)]
    assert samples(range(6), sampler=hvd.elastic.ElasticSampler(range(6))) == [*range(6)]
    with pytest.raises(ValueError, match="ElasticSampler pads the data set to 6 samples"):
        samples(range(5), sampler=hvd.elastic.ElasticSampler(range(5)))


@on(THREE)
def test_a_metric_may_be_a_dict_or_an_array_and_a_rank_may_have_none():
    rank = hvd.rank()
    totals = {"loss": torch.tensor(1.5, requires_grad=True), "right": rank} if rank else {}
    assert hvd.average_metric(totals, 2 * rank) == {"loss": 0.5, "right": 0.5}
    by_class = hvd.average_metric(torch.tensor([1, 0]) if rank else 0, np.array([rank, 0]))
    np.testing.assert_equal(by_class, [2 / 3, np.nan])
    assert hvd.average_metric((1e16, 1.0, -1e16)[rank], 1) == 1 / 3
    assert hvd.average_metric(3 if rank else {}, rank) == 2
    with pytest.raises(ValueError, match=r"different shapes, \[\[1\], \[2\], \[3\]\]"):
        hvd.average_metric(torch.tensor([rank]).bincount(), 1)
    with pytest.raises(ValueError, match="the count is 0 on every rank"):
        hvd.average_metric(0, 0)


@on(THREE)
def test_batch_norm_gets_the_statistics_of_all_ranks_data():
    data = torch.randn(3, 2000, 4, generator=torch.Generator().manual_seed(0))
    data += torch.arange(3).view(3, 1, 1)
    model, expected = (nn.Sequential(nn.BatchNorm1d(4, momentum=None)) for _ in range(2))
    model(data[hvd.rank()])
    expected(data.flatten(0, 1))
    hvd.average_batch_norm(model)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-3, atol=0)
    assert_same_on_all_ranks(model.buffers())
    before = copy.deepcopy(model.state_dict())
    hvd.average_batch_norm(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    hvd.average_batch_norm(nn.Linear(1, 1))


@on(TWO)
def test_evaluating_with_a_loader_for_training_is_refused():
    model = nn.Linear(1, 1)
    model, optimizer, loader = hvd.prepare(model, sgd(model), DataLoader(range(4)))
    list(loader)
    with torch.no_grad(), pytest.raises(ValueError, match="evaluation=True"):
        list(loader)
    model.eval()
    with pytest.raises(ValueError, match="evaluation=True"):
        list(loader)
    with pytest.raises(ValueError, match="evaluation=True"):
        list(hvd.prepare(DataLoader(range(4))))
    for _ in loader:  # as with frozen norm layers
        optimizer.step()
    for _ in loader:  # as for the Fisher information
        model(torch.ones(1)).backward()


@on(ONE, TWO, THREE)
def test_predictions_are_gathered_in_the_order_of_the_data_set():
    data = torch.arange(11)
    longest_first = [[10, 3], [9], [0, 1, 2, 8], [7, 4], [5, 6]]
    for loader, split in (
        (DataLoader(data, 2), "interleaved"),
        (DataLoader(data, 2, shuffle=True), "interleaved"),
        (DataLoader(data, 2), "contiguous"),
        (DataLoader(data, batch_sampler=longest_first), "interleaved"),
        (DataLoader(data, 2, sampler=DistributedSampler(data, hvd.size(), hvd.rank())), "own"),
        (DataLoader(data.tensor_split(hvd.size())[hvd.rank()], 2), "own"),
        (DataLoader(Stream(11), 2), "interleaved"),
    ):
        loader = hvd.prepare(loader, evaluation=True, split=split)
        squares = torch.cat([batch**2 for batch in loader])
        assert torch.equal(hvd.gather_predictions(squares, loader), data**2)
    assert hvd.gather_predictions(squares.numpy(), loader).tolist() == (data**2).tolist()

    loader = hvd.prepare(DataLoader(["a", "b"], 4), evaluation=True)
    assert hvd.gather_predictions(flat(loader), loader) == ["a", "b"]
    with pytest.raises(ValueError, match=r"rank 0 has had \d sample.s., but passes 3"):
        hvd.gather_predictions([1, 2, 3], loader)
    with pytest.raises(ValueError, match="evaluation=True"):
        hvd.gather_predictions([], hvd.prepare(DataLoader(data)))


@on(THREE)
def test_bad_input_is_refused_on_every_rank():
    def refused(message, *objects, error=ValueError, **options):
        with pytest.raises(error, match=message):
            list(hvd.prepare(*objects, **options))

    for data in range, Stream:
        refused("the loader is empty", DataLoader(data(0)))
        refused("the loader is empty", DataLoader(data(0)), evaluation=True)
        refused(r"has 2 \w+\(s\) for 3 ranks", DataLoader(data(2), 8))
        refused("too few to give 3 ranks a batch of 2", DataLoader(data(5), 2, drop_last=True))
    few = range(2)
    refused(r"has 2 sample", DataLoader(few, sampler=DistributedSampler(few, 3, hvd.rank())))
    refused("random_split", DataLoader(Subset(range(9), [hvd.rank(), 7, 8])))
    refused("needs a map-style", DataLoader(Stream(9)), split="contiguous")
    refused("split is 'rows'", DataLoader(range(9)), split="rows")
    refused("prepared already", hvd.prepare(DataLoader(range(9))))
    refused("Call prepare", hvd.Checkpoint("unused", loader=DataLoader(range(9))).loader)
    refused("lazy", nn.LazyLinear(1))
    refused("a call of their own", sgd(nn.Linear(1, 1)), evaluation=True, error=TypeError)
    refused("argument 2 is a list", nn.Linear(1, 1), [1, 2], error=TypeError)
    refused("pass its .module", nn.DataParallel(nn.Linear(1, 1)), error=TypeError)
    refused(
        "got evaluate, .* but it got no optimizer",
        DataLoader(range(9)),
        evaluate=True,
        error=TypeError,
    )


def test_a_batch_of_any_structure_is_moved():
    pair = collections.namedtuple("pair", "tensor name")
    batch = [{"a": (torch.ones(1), 3)}, pair(torch.ones(2), "x")]
    result = moved(batch, torch.device("meta"))
    assert result[0]["a"][0].is_meta
    assert result[1].tensor.is_meta
    assert (result[0]["a"][1], result[1].name, batch[0]["a"][0].is_meta) == (3, "x", False)

    class InPlace:
        def to(self, device):
            self.device = device

    record = dataclasses.make_dataclass("record", ["tensor", "other"], frozen=True, slots=True)
    result = moved(record(torch.ones(1), InPlace()), torch.device("meta"))
    assert result.tensor.device == result.other.device == torch.device("meta")
