"""The oracle is the same loop with no Checkpoint, which nothing stops."""

import collections
import contextlib
import errno
import os
import pickle
import random
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import roundel.torch as hvd
from support.ranks import TWO_HOSTS, Job, on

JOBS = Job(1, is_full=True), TWO_HOSTS
STORED = Path(__file__).with_name("stored")
SAMPLES = torch.arange(46.0).div(46).unsqueeze(1)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES[torch.randperm(12)])


def sharded():
    return data.DistributedSampler(SAMPLES, hvd.size(), hvd.rank())


def own_generator():
    return torch.Generator().manual_seed(torch.initial_seed())


LOADERS = {
    "sharded": lambda: data.DataLoader(SAMPLES, 4, sampler=sharded()),
    "workers": lambda: data.DataLoader(SAMPLES, 4, sampler=sharded(), num_workers=1),
    "shuffled": lambda: data.DataLoader(SAMPLES[:16], 4, shuffle=True),
    "generator": lambda: data.DataLoader(
        SAMPLES[:16], 4, shuffle=True, generator=own_generator(), num_workers=1
    ),
    "persistent": lambda: data.DataLoader(
        SAMPLES[:16], 4, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "batch sampler": lambda: data.DataLoader(
        SAMPLES, batch_sampler=data.BatchSampler(sharded(), 4, False)
    ),
    "stream": lambda: data.DataLoader(Stream(), 3),
    "elastic": lambda: data.DataLoader(SAMPLES, 4, sampler=hvd.elastic.ElasticSampler(SAMPLES)),
}


class Run:
    def __init__(self, kind, seed):
        for seed_with in torch.manual_seed, random.seed, np.random.seed:
            seed_with(seed + hvd.rank())
        self.model = nn.Sequential(
            nn.Linear(1, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), np.float64(0.1))
        hvd.DistributedOptimizer(self.optimizer, root_rank=0)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 6, 6])
        self.loader = LOADERS[kind]()
        self.noise = np.random.default_rng(seed + hvd.rank())
        self.progress = {"epoch": 0, "steps": 0}

    def checkpoint(self, folder, **options):
        return hvd.Checkpoint(folder, **vars(self), **options)

    def train(self, pause=lambda: None):
        """Returns the bits of all that it has touched. It calls `pause` wherever it could save."""
        progress, sampler = self.progress, getattr(self.loader.batch_sampler, "sampler", None)
        is_elastic = isinstance(sampler, hvd.elastic.ElasticSampler)
        while progress["epoch"] < 2:
            if isinstance(sampler, data.DistributedSampler):
                sampler.set_epoch(progress["epoch"])
            for batch in self.loader:
                shift = random.random() + np.random.rand() + self.noise.random()
                self.optimizer.zero_grad()
                (self.model(batch * shift) - batch).square().mean().backward()
                self.optimizer.step()
                self.scheduler.step()
                progress["steps"] += 1
                if is_elastic:
                    sampler.record_batch(0, 4)
                pause()
            progress["epoch"] += 1
            if is_elastic:
                sampler.set_epoch(progress["epoch"])
            pause()
        tensors = *self.model.state_dict().values(), torch.rand(1)
        return progress, [tensor.tolist() for tensor in tensors]


@contextlib.contextmanager
def private_folder():
    """Each rank has its own, as without a shared file system."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name, "run")


def names_in(folder):
    return hvd.broadcast_object(
        sorted(set(os.listdir(folder)) - {".roundel-lock"}) if hvd.rank() == 0 else None
    )


@on(*JOBS)
def test_a_run_continues_bit_for_bit_from_any_step():
    assert_continues("sharded", "shuffled", "batch sampler", "stream", "elastic")


@on(Job(1, is_full=True), Job((2, 1), is_full=True))  # data/test_resuming.py has workers too
def test_so_it_does_with_workers():
    assert_continues("workers", "generator", "persistent")


def assert_continues(*kinds):
    for kind in kinds:
        expected = Run(kind, 0).train()
        with private_folder() as folder:
            first = Run(kind, 0)
            checkpoint = first.checkpoint(folder, keep=None)
            assert checkpoint.restore() is None
            assert first.train(checkpoint.save) == expected, kind
            assert folder.exists() == (hvd.rank() == 0)
            names = names_in(folder)
            middle = len(names) // 2  # the end of the first epoch
            for count in len(names) - 1, middle + 1, middle, middle - 1, 1:
                for name in names[count:] if hvd.rank() == 0 else ():
                    (folder / name).unlink(missing_ok=True)
                second = Run(kind, 100)
                assert second.checkpoint(folder).restore().name == names[count - 1]
                assert second.train() == expected, (kind, count)


@on(*JOBS)
def test_a_sampler_stands_for_its_loader_which_stays_what_it_was():
    with private_folder() as folder:
        loader = LOADERS["sharded"]()
        loader.sampler.set_epoch(3)
        expected = torch.cat(list(loader))
        checkpoint = hvd.Checkpoint(folder, sampler=loader.sampler)
        batches = iter(loader)
        first = next(batches)
        assert len(iter(loader)) == len(loader)
        next(iter(loader))  # a peek, which must not count
        checkpoint.save()
        loader = LOADERS["sharded"]()
        hvd.Checkpoint(folder, sampler=loader.sampler).restore()
        assert torch.equal(torch.cat([first, *loader]), expected)
        assert (
            len(loader) == len(list(pickle.loads(pickle.dumps(loader)))) == -(-len(expected) // 4)
        )
        with pytest.raises(TypeError, match="a sampler that 0 DataLoaders use"):
            hvd.Checkpoint(folder, sampler=sharded())


@on(*JOBS)
def test_a_stored_file_of_two_ranks_goes_on_at_another_count():
    # It has two steps of epoch 1 behind it, with batches of 4.
    stored = torch.load(STORED / "checkpoint-000001.pt", weights_only=True)
    assert (stored["format_version"], len(stored["per_rank"])) == (1, 2)
    with private_folder() as folder:
        if hvd.rank() == hvd.size() - 1:  # which is on the other host
            shutil.copytree(STORED, folder)
        run = Run("sharded", 100)
        checkpoint = run.checkpoint(folder)
        checkpoint.restore()
        assert checkpoint.save().name == "checkpoint-000002.pt"
    assert run.progress == {"epoch": 1, "steps": 8}
    assert run.optimizer.param_groups[0]["lr"] == pytest.approx(1e-4)
    assert torch.equal(run.model[0].weight, stored["model"]["0.weight"])
    assert run.optimizer.state[run.model[0].weight]["step"] == 8

    order = torch.randperm(46, generator=torch.Generator().manual_seed(1))
    repeated = 16 % (4 * hvd.size())
    seen = hvd.allgather(torch.cat(list(run.loader)))
    padding = order[: -46 % hvd.size()]
    assert set(seen.flatten().tolist()) == set(
        SAMPLES[torch.cat([order[16 - repeated :], padding])].flatten().tolist()
    )


@on(TWO_HOSTS)
def test_a_new_rank_takes_only_the_random_state_that_all_are_meant_to_share():
    with private_folder() as folder:
        if hvd.rank() == 0:
            shutil.copytree(STORED, folder)
        run = Run("sharded", 100)
        random.seed(0)
        before = run.noise.bit_generator.state, torch.get_rng_state()
        run.checkpoint(folder).restore()
    has_kept = run.noise.bit_generator.state == before[0], torch.get_rng_state().equal(before[1])
    assert has_kept == (hvd.rank() == 2,) * 2
    draws = hvd.allgather_object(random.random())
    assert draws[2] == draws[0] != random.Random(0).random()


@on(*JOBS)
def test_it_keeps_the_last_few_and_passes_over_damage():
    def flip_a_weight(content):
        return content.replace(b"\x00\x00\xa0\x40" * 50, b"\x00\x00\xa0\x41" * 50)

    with private_folder() as folder:
        weights, log = torch.zeros(50), {"losses": collections.defaultdict(list)}
        checkpoint = hvd.Checkpoint(folder, weights=weights, step=0, log=log)
        for checkpoint.step in range(1, 6):
            weights.fill_(checkpoint.step)
            checkpoint.save()
        assert names_in(folder) == [f"checkpoint-00000{n}.pt" for n in (3, 4, 5)]
        for number, damage in (5, flip_a_weight), (4, lambda old: old[:-100]), (3, lambda _: b""):
            path = folder / f"checkpoint-00000{number}.pt"
            if hvd.rank() == 0:
                path.write_bytes(damage(path.read_bytes()))
            if number == 3:
                break
            warns = pytest.warns(RuntimeWarning, match=f"{path.name} is damaged")
            with warns if hvd.rank() == 0 else contextlib.nullcontext():
                checkpoint.restore()
            assert checkpoint.step == weights[0] == number - 1
            assert log["losses"]["new"] == []
        with pytest.raises(OSError, match=r"000003\.pt is damaged.*no undamaged file"):
            checkpoint.restore()


@on(*JOBS)
def test_what_it_cannot_store_or_load_is_named_on_every_rank():
    with private_folder() as folder:
        with pytest.raises(TypeError, match="paths holds an object of type PosixPath"):
            hvd.Checkpoint(folder, paths=[folder])
        with pytest.raises(ValueError, match="keep must be 1 or more"):
            hvd.Checkpoint(folder, keep=0)
        checkpoint = hvd.Checkpoint(folder, model=nn.Linear(1, 1), best=0)
        with pytest.raises(AttributeError, match="no entry 'bets'"):
            checkpoint.bets = 1
        checkpoint.save()
        checkpoint.best = object()
        with pytest.raises(TypeError, match="best holds an object of type object"):
            checkpoint.save()
        assert names_in(folder) == ["checkpoint-000001.pt"]
        with pytest.raises(ValueError, match="has no entry 'net', but only: model, best"):
            hvd.Checkpoint(folder, net=nn.Linear(1, 1)).restore()
        with pytest.raises(ValueError, match=r"model does not fit the one in .*000001\.pt"):
            hvd.Checkpoint(folder, model=nn.Linear(2, 1)).restore()
        if hvd.rank() == 0:
            torch.save({"format_version": 3}, folder / "checkpoint-000009.pt")
        with pytest.raises(
            ValueError, match="has format version 3, and this Roundel reads up to 2"
        ):
            checkpoint.restore()
    with pytest.raises(OSError, match="cannot write /dev/null/run") as caught:
        hvd.Checkpoint("/dev/null/run").save()
    assert caught.value.errno == errno.ENOTDIR


class Calls(data.Dataset):
    """Its samples are what a collective says in a worker, after a scheduler's warning to it."""

    def __len__(self):
        return 1

    def __getitem__(self, _index):
        os.kill(os.getpid(), signal.SIGUSR2)
        with pytest.raises(hvd.CollectiveError) as caught:
            hvd.barrier()
        return str(caught.value)


@on(TWO_HOSTS)
def test_ranks_agree_on_a_warning_which_spares_the_workers_of_every_start_mode():
    with hvd.Preemption() as preemption:
        mode = ["fork", "spawn", "forkserver"][hvd.rank()]
        ((error,),) = data.DataLoader(Calls(), num_workers=1, multiprocessing_context=mode)
        assert ("fork of a rank" if mode == "fork" else "has not been initialised") in error
        answers = []
        for step in range(5):
            if (step, hvd.rank()) == (3, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            answers.append(preemption.requested())
        assert answers == [False] * 3 + [True] * 2
        if (child := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == signal.SIGTERM
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
