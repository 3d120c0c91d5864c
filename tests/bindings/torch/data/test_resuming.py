"""A resumed loader against the same one in a run that nothing stops."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
)

import roundel.torch as hvd
from support.ranks import ONE, TWO, Job, on
from support.training import shared_folder

STORED = Path(__file__).with_name("stored")
COUNT = 18
ALL_RANKS = Job(1, is_full=True), TWO, Job(3, is_full=True)


def noise():
    return float(torch.rand(())) + random.random() + np.random.rand()


class Noisy(Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return torch.tensor([index, noise()], dtype=torch.float64)


class NoisyStream(IterableDataset):
    """It draws both as it starts and as it goes."""

    def __init__(self, count=COUNT):
        self.count = count

    def __iter__(self):
        return map(Noisy().__getitem__, torch.randperm(self.count).tolist())


class ByEpoch(Sampler):
    """It does not show its epoch."""

    _epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __len__(self):
        return COUNT

    def __iter__(self):
        return iter(random.Random(self._epoch).sample(range(COUNT), COUNT))


class StreamByEpoch(ByEpoch, IterableDataset):
    pass


class Lazy(Sampler):
    def __len__(self):
        return COUNT

    def __iter__(self):
        return (random.randrange(COUNT) for _ in range(COUNT))


class Counting(Sampler):
    """It keeps its own place, which it forgets as the next pass starts."""

    def __init__(self):
        self.at = self.start = 0

    def __len__(self):
        return COUNT

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < COUNT:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class Tape(IterableDataset):
    """It keeps its own place, and each pass goes on from the last."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        end = self.at - self.at % COUNT + COUNT
        while self.at < end:
            self.at += 1
            yield torch.tensor([self.at, noise()], dtype=torch.float64)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Rewinding(Tape):
    """It goes back to its start when it ends, as torchdata's manual has it."""

    def __iter__(self):
        while self.at < COUNT:
            self.at += 1
            yield torch.tensor([self.at, noise()], dtype=torch.float64)
        self.at = 0


class Wrapping(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield -batch


def stateful(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def hugging_face(is_streamed):
    import datasets

    table = datasets.Dataset.from_dict({"x": range(COUNT)})
    return table.to_iterable_dataset(3).shuffle(seed=0, buffer_size=5) if is_streamed else table


def xs(rows):
    return torch.tensor([row["x"] for row in rows])


def own(loader):
    return hvd.prepare(loader, split="own")


def with_generator():
    return RandomSampler(
        range(COUNT), generator=torch.Generator().manual_seed(torch.initial_seed())
    )


def sharded():
    return DistributedSampler(range(COUNT), hvd.size(), hvd.rank())


WORKER = {"num_workers": 1}
KEPT = {"num_workers": 1, "persistent_workers": True}

PLAIN = {
    "shuffled": lambda: hvd.prepare(DataLoader(Noisy(), 3, shuffle=True)),
    "by epoch": lambda: hvd.prepare(DataLoader(Noisy(), 3, sampler=ByEpoch())),
    "contiguous": lambda: hvd.prepare(DataLoader(Noisy(), 3), split="contiguous"),
    "subclass": lambda: hvd.prepare(Wrapping(Noisy(), 3, shuffle=True)),
    "sharded": lambda: hvd.prepare(DataLoader(Noisy(), 3, sampler=sharded())),
    "own place": lambda: hvd.prepare(DataLoader(Noisy(), 3, sampler=Counting())),
    "own, lazy": lambda: own(DataLoader(Noisy(), 6, sampler=Lazy())),
    "own, uneven": lambda: own(DataLoader(range(9 - 3 * hvd.rank()), 3, shuffle=True)),
    "stream": lambda: hvd.prepare(DataLoader(NoisyStream(), 3)),
    "stream by epoch": lambda: hvd.prepare(DataLoader(StreamByEpoch(), 3)),
    "own stream": lambda: own(DataLoader(NoisyStream(9 - 3 * hvd.rank()), 3)),
    "unprepared, lazy": lambda: DataLoader(Noisy(), 6, sampler=Lazy()),
    "unprepared stream": lambda: DataLoader(NoisyStream(), 6),
}
WITH_WORKERS = {
    "workers": lambda: hvd.prepare(DataLoader(Noisy(), 3, shuffle=True, num_workers=2)),
    "generator": lambda: hvd.prepare(DataLoader(Noisy(), 3, sampler=with_generator(), **WORKER)),
    "kept": lambda: hvd.prepare(DataLoader(Noisy(), 3, shuffle=True, **KEPT)),
    "own place": lambda: DataLoader(Noisy(), 6, sampler=Counting(), **WORKER),
    "stream, kept": lambda: hvd.prepare(DataLoader(NoisyStream(), 3, **KEPT)),
    "own stream, kept": lambda: own(DataLoader(NoisyStream(), 6, **KEPT)),
}
OF_LIBRARIES = {
    "stateful": lambda: hvd.prepare(stateful(Noisy(), 3, shuffle=True)),
    "stateful stream": lambda: hvd.prepare(stateful(NoisyStream(), 3)),
    "tape": lambda: hvd.prepare(stateful(Tape(), 4)),
    "rewinding": lambda: hvd.prepare(stateful(Rewinding(), 4)),
    "in a worker": lambda: hvd.prepare(stateful(Rewinding(), 4, **KEPT)),
    "tape in a worker": lambda: hvd.prepare(stateful(Tape(), 4, **KEPT)),
    "mapped": lambda: hvd.prepare(DataLoader(hugging_face(False), 3, True, collate_fn=xs)),
    "streamed": lambda: hvd.prepare(DataLoader(hugging_face(True), 3, collate_fn=xs)),
    "both": lambda: hvd.prepare(stateful(hugging_face(True), 3, collate_fn=xs)),
    "both, unprepared": lambda: stateful(hugging_face(True), 6, collate_fn=xs),
}


def run(make, folder, seed=0, saves=False):
    """Returns what it has seen, and for each file that it has saved, how much of that."""
    for seed_with in torch.manual_seed, random.seed, np.random.seed:
        seed_with(seed)
    checkpoint = hvd.Checkpoint(folder, keep=None, loader=make(), epoch=0)
    checkpoint.restore()
    seen, files = [], {}
    while checkpoint.epoch < 3:
        for batch in checkpoint.loader:
            seen.append((batch.tolist(), noise()))
            if saves and checkpoint.epoch == 1:
                files[checkpoint.save()] = len(seen)
        checkpoint.epoch += 1
        if saves and checkpoint.epoch == 2:
            files[checkpoint.save()] = len(seen)
    return seen, files


def check_resuming(kinds):
    for kind, make in kinds.items():
        with shared_folder() as folder:
            seen, files = run(make, folder, saves=True)
            assert len(files) >= 3, kind
            for path, count in reversed(files.items()):
                assert run(make, folder, seed=7)[0] == seen[count:], (kind, count)
                hvd.barrier()
                if hvd.rank() == 0:
                    path.unlink()


@on(*ALL_RANKS)
def test_a_resumed_run_sees_the_samples_and_noise_of_an_unbroken_one():
    check_resuming(PLAIN)


@on(*ALL_RANKS)
def test_so_it_does_with_workers():
    check_resuming(WITH_WORKERS)


@on(*ALL_RANKS)
def test_so_it_does_with_each_library():
    check_resuming(OF_LIBRARIES)
    for kind in "stateful", "stateful stream", "mapped", "streamed", "both":
        loader = OF_LIBRARIES[kind]()
        epochs = [[batch.view(3, -1)[:, 0] for batch in loader] for _ in range(2)]
        first, second = (hvd.allgather(torch.cat(batches)).tolist() for batches in epochs)
        assert sorted(first) == sorted(second) == list(range(COUNT)), kind
        assert first != second, kind


@on(TWO)
def test_a_prepared_loader_has_a_state_of_its_own():
    loader, other = PLAIN["by epoch"](), PLAIN["by epoch"]()
    list(loader)
    batches = iter(loader)
    next(batches)
    other.load_state_dict(loader.state_dict())
    assert [batch[:, 0].tolist() for batch in other] == [batch[:, 0].tolist() for batch in batches]


@on(ONE, TWO)
def test_a_save_after_break_resumes_there_unless_the_program_has_moved_on():
    def first_after(leave, stop=1, trains=True, prepares=True, passes=1):
        """The number of the batch that a resumed run starts with."""

        def set_up(folder):
            loader = DataLoader(range(40), 2, sampler=DistributedSampler(range(40), 1, 0, False))
            optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1)
            loader = hvd.prepare(loader) if prepares else loader
            return hvd.Checkpoint(folder, loader=loader, optimizer=optimizer, epoch=0, step=0)

        with shared_folder() as folder:
            checkpoint = set_up(folder)
            for _ in range(passes):
                for step, _ in enumerate(checkpoint.loader):
                    if trains:
                        checkpoint.optimizer.param_groups[0]["params"][0].sum().backward()
                    if step == stop:
                        break
            leave(checkpoint)
            checkpoint.save()
            checkpoint = set_up(folder)
            checkpoint.restore()
            return len(checkpoint.loader) - len(list(checkpoint.loader))

    for prepares in True, False:
        assert first_after(lambda _: None, prepares=prepares) == 2
        assert first_after(lambda one: one.loader.sampler.set_epoch(5), prepares=prepares) == 0
    assert first_after(lambda _: None, stop=0) == 1
    assert first_after(lambda one: setattr(one, "step", 2)) == 2
    assert first_after(lambda one: setattr(one, "epoch", 1)) == 0
    assert first_after(lambda one: setattr(one, "epoch", 2), passes=3) == 2  # noted only now
    assert first_after(lambda one: setattr(one, "epoch", 3), passes=3) == 0
    assert first_after(lambda one: list(one.loader)) == 0
    assert first_after(lambda _: None, stop=0, trains=False) == 0  # a peek


@on(TWO)
def test_a_stream_that_does_not_repeat_is_refused_on_resuming():
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().random(COUNT))

    loader, other = own(DataLoader(Unseeded())), own(DataLoader(Unseeded()))
    batches = iter(loader)
    next(batches)
    other.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="gives different samples than when the state was saved"):
        iter(other)


STORED_LOADERS = {
    "shuffled": lambda: hvd.prepare(DataLoader(range(COUNT), 3, shuffle=True)),
    "kept": lambda: hvd.prepare(DataLoader(range(COUNT), 3, shuffle=True, **KEPT)),
    "sharded": lambda: hvd.prepare(DataLoader(range(COUNT), 3, sampler=sharded())),
    "stream": lambda: hvd.prepare(DataLoader(NoisyStream(), 3)),
    "stateful": lambda: hvd.prepare(stateful(range(COUNT), 3)),
    "unprepared": lambda: stateful(range(COUNT), 6, shuffle=True),
}


@on(TWO)
def test_plain_and_library_loaders_in_a_stored_file_go_on_where_they_were():
    # Each is one batch into its second pass. `rest` has what each rank then went on to get.
    with shared_folder() as folder:
        if hvd.rank() == 0:
            shutil.copytree(STORED, folder, dirs_exist_ok=True)
        loaders = {name: make() for name, make in STORED_LOADERS.items()}
        checkpoint = hvd.Checkpoint(folder, **loaders)
        checkpoint.restore()
        checkpoint.save()
        checkpoint.restore()
    rest = torch.load(STORED / "rest.pt", weights_only=True)[hvd.rank()]
    assert {name: [batch.tolist() for batch in one] for name, one in loaders.items()} == rest
