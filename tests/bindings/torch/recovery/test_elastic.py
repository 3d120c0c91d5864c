"""Elastic states within one job. tests/faults has the restarts, and horovod/ the comparison."""

import contextlib
import itertools
import os
import random
import shutil
import tempfile
import threading
import types
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import roundel.torch as hvd
from horovod.torch.elastic import state as handlers
from roundel import _core
from roundel._recovery import commits
from support.ranks import THREE, on

STORED = Path(__file__).with_name("stored")


@contextlib.contextmanager
def state_folder(*files):
    """Gives a function that makes the next state the first, as after a restart."""
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, ROUNDEL_STATE_DIR=name):
        for file in files:
            shutil.copy(file, name)
        yield lambda: setattr(commits, "_states", itertools.count(1))


def make_state(seed):
    torch.manual_seed(seed)
    model = nn.Linear(2, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1, momentum=0.5))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    sampler = hvd.elastic.ElasticSampler(range(20), seed=7)
    return hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, sampler=sampler, log=[])


def take_step(state):
    state.optimizer.zero_grad()
    state.model(torch.ones(2)).sum().backward()
    state.optimizer.step()
    state.scheduler.step()
    state.sampler.record_batch(0, 3)
    state.log = [*state.log, "step"]


@on(THREE)
def test_a_stored_commit_of_two_ranks_goes_on_with_three():
    # It was made after one step from the weights of seed 0.
    with state_folder(STORED / "state1-000001.zip") as restart:
        restart()
        state, sizes = make_state(100), []
        state.register_reset_callbacks([lambda: sizes.append(hvd.size())])
        left = hvd.elastic.run(lambda state: hvd.allgather_object(list(state.sampler)))(state)
    take_step(state)
    torch.manual_seed(0)
    assert torch.allclose(state.model.weight, nn.Linear(2, 1).weight - 1 - 0.5 * 1.5)
    assert (state.log, sizes, state.scheduler.get_last_lr()) == (["step"] * 2, [3], [0.25])
    order = list(range(20))
    random.Random(7).shuffle(order)
    assert list(itertools.chain(*zip(*left, strict=True))) == [*order[6:], order[6]]


class Tally:
    count = 0


class TallyHandler(handlers.StateHandler):
    def save(self):
        self.count = self.value.count

    def restore(self):
        self.value.count = self.count

    def sync(self):
        self.value.count = hvd.broadcast_object(self.value.count)


class TallyState(hvd.elastic.State):
    def __init__(self, tally):
        super().__init__(hvd.broadcast_object, hvd.rank)
        self.tally = self.value = tally

    save, restore, sync = TallyHandler.save, TallyHandler.restore, TallyHandler.sync


@on(THREE)
def test_a_programs_own_states_and_handlers_survive_a_restart():
    @hvd.elastic.run
    def add_one(state):
        state.tally.count += 1
        state.commit()

    handlers.set_handler_registry([(Tally, TallyHandler), *handlers.get_handler_registry()])
    with state_folder() as restart:
        for life in 1, 2, 3:
            restart()
            tallies = Tally(), Tally()
            tallies[1].count = 10
            add_one(TallyState(tallies[0]))
            add_one(hvd.elastic.TorchState(tally=tallies[1]))
            assert [tally.count for tally in tallies] == [life, 10 + life]


@on(THREE)
def test_each_function_resumes_from_its_own_commit():
    def count_to_two(state, phase):
        while state.epoch < 2:
            state.epoch, state.log = state.epoch + 1, [*state.log, phase]
            state.commit()
            if state.log == ["pre", "pre", "fine"]:
                raise KeyError

    def program():
        state = hvd.elastic.ObjectState(epoch=0, log=[])
        hvd.elastic.run(lambda state: count_to_two(state, "pre"))(state)
        assert state.log == ["pre", "pre"]
        state.epoch = 0
        state.save()
        hvd.elastic.run(lambda state: count_to_two(state, "fine"))(state)
        return state.log

    with state_folder() as restart:
        restart()
        with pytest.raises(KeyError):
            program()
        restart()
        assert program() == ["pre", "pre", "fine", "fine"]


@on(THREE)
def test_a_move_to_other_hosts_keeps_the_loaders_place():
    def program(moves_at):
        sampler = data.DistributedSampler(range(18), hvd.size(), hvd.rank(), shuffle=False)
        state = hvd.elastic.TorchState(loader=data.DataLoader(range(18), sampler=sampler), seen=[])

        @hvd.elastic.run
        def read(state):
            for (sample,) in state.loader:
                state.seen = [*state.seen, int(sample)]
                with mock.patch.object(
                    _core, "have_hosts_changed", return_value=sample == moves_at
                ):
                    state.commit() if sample < 6 else state.check_host_updates()
            return state.seen

        return read(state)

    with state_folder() as restart:
        for moves_at in 3, 9:
            restart()
            with pytest.raises(SystemExit):
                program(moves_at)
        restart()
        seen = program(None)
    assert seen == list(range(hvd.rank(), 18, 3))


@on(THREE)
def test_with_no_launcher_to_restart_it_an_error_is_retried_once_for_each_commit():
    tries = []

    @hvd.elastic.run
    def train(state):
        tries.append(state.model.bias.item())
        take_step(state)
        if len(tries) == 2:
            state.commit()
        hvd.allreduce(torch.ones(hvd.rank()), name="uneven")

    with pytest.warns(RuntimeWarning), pytest.raises(hvd.CollectiveError, match="disagree"):
        train(make_state(0))
    assert tries == pytest.approx([tries[0], tries[0], tries[0] - 1])


@on(THREE)
def test_uneven_batches_end_in_advice_to_join_and_init_works_again():
    state = make_state(0)
    take_step(state)
    gives_way = pytest.warns(RuntimeWarning) if hvd.rank() else contextlib.nullcontext()
    with gives_way, pytest.raises(hvd.CollectiveError) as caught:
        take_step(state) if hvd.rank() else hvd.allreduce(torch.ones(1), name="accuracy")
    lines = str(caught.value).splitlines()
    step_line = take_step.__code__.co_firstlineno + 3
    assert lines[2].split()[:4] == ["rank", "0", "allreduce", "'accuracy'"]
    assert lines[3].split()[-3:] == [f"test_elastic.py:{step_line}", "rank", "0"]
    assert lines[4].startswith("Likely cause: uneven batches")
    assert "Call join()" in lines[4]
    hvd.shutdown()
    hvd.init()


@on(THREE)
def test_a_retry_undoes_what_was_changed_in_place_since_the_commit():
    state = hvd.elastic.TorchState(steps=[], totals={"seen": torch.zeros(1)})
    failures = [3]

    @hvd.elastic.run
    def train(state):
        while len(state.steps) < 5:
            state.steps.append(len(state.steps))
            state.totals["seen"] += 1
            visited.append(state.steps[-1])
            if len(state.steps) in failures:
                hvd.allreduce(torch.zeros(failures.pop() + hvd.rank()))
            state.commit()

    visited = []
    with pytest.warns(RuntimeWarning, match="going back to the last commit"):
        train(state)
    assert visited == [0, 1, 2, 2, 3, 4]
    assert (state.steps, state.totals["seen"].item()) == ([0, 1, 2, 3, 4], 5)


def test_restoring_refills_the_containers_that_the_program_holds():
    model, losses, counts = nn.Linear(2, 1), [1], np.zeros(2)
    state = hvd.elastic.TorchState(model, decayed=[model.weight], losses=losses, counts=counts)
    with torch.no_grad():
        model.weight += 1
    losses.append(threading.Lock())  # which cannot even be pickled
    counts += 1
    state.restore()
    assert state.decayed[0] is model.weight
    assert state.losses is losses
    assert state.counts is counts
    assert (losses, counts.tolist()) == ([1], [0, 0])


def train_parameters_among_the_plain_values(interruption):
    def make():
        loose, inside, net = (
            nn.Parameter(torch.ones(1)),
            nn.Parameter(torch.ones(1)),
            nn.PReLU(1, 1),
        )
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([loose, inside, net.weight], 0.25))
        extras = {"nets": (net,), "head": types.SimpleNamespace(weights=[inside])}
        return hvd.elastic.TorchState(optimizer=optimizer, loose=loose, extras=extras, step=0)

    def weights_of(state):
        nets, head = state.extras.values()
        return torch.cat([state.loose, *head.weights, nets[0].weight])

    def train(state):
        while state.step < 4:
            state.optimizer.zero_grad()
            weights_of(state).square().sum().backward()
            state.optimizer.step()  # which halves each weight
            state.step += 1
            now = pending.pop(state.step, None)
            if now == "retry":
                hvd.allreduce(torch.zeros(hvd.rank()))
            elif now == "restart":
                return
            state.commit()

    pending = {3: interruption}
    with state_folder() as restart, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "going back to the last commit")
        for _ in range(2 if interruption == "restart" else 1):
            restart()
            state = make()
            hvd.elastic.run(train)(state)
    return weights_of(state).tolist()


@on(THREE)
def test_parameters_among_the_plain_values_go_on_training():
    for interruption in "none", "retry", "restart":
        assert train_parameters_among_the_plain_values(interruption) == [1 / 16] * 3, interruption
