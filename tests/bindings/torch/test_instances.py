"""Schedulers, scalers and loaders are known without being handed over, in a frozen heap too."""

import copy
import gc
import inspect
import pickle
import weakref
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import roundel.torch as hvd
from roundel.torch import _instances
from roundel.torch._instances import GradScaler, instances_of, scaler_in_use
from support.heap import thawed_afterwards
from support.ranks import TWO, on
from support.training import (
    Distributed,
    batch,
    make_model,
    make_scaler,
    run_steps,
    sgd,
    shared_folder,
)


def is_known(one, cls):
    return any(other is one for other in instances_of(cls))


def clones_of(one):
    return copy.copy(one), copy.deepcopy(one), pickle.loads(pickle.dumps(one))


def test_new_copied_and_unpickled_objects_are_known_and_not_kept_alive():
    for make, cls in (
        (lambda: DataLoader(range(3)), DataLoader),
        (lambda: GradScaler(enabled=False), GradScaler),
        (lambda: lr_scheduler.StepLR(sgd(make_model()), 1), lr_scheduler.LRScheduler),
    ):
        made = make()
        assert all(is_known(one, cls) for one in (made, *clones_of(made)))
        reference = weakref.ref(made)
        del made
        assert reference() is None


def test_subclasses_are_known_and_the_classes_look_as_they_did():
    class Counted:
        def __new__(cls, count):
            one = super().__new__(cls)
            one.given = count
            return one

    @dataclass  # so it is not hashable, and skips its bases' __init__
    class Loader(DataLoader, Counted):
        count: int

    loader = Loader(3)
    assert (is_known(loader, DataLoader), loader.given) == (True, 3)
    assert [*inspect.signature(DataLoader).parameters][:2] == ["dataset", "batch_size"]
    assert [*inspect.signature(Loader).parameters] == ["count"]
    with pytest.raises(TypeError, match="unexpected keyword"):
        DataLoader(range(3), size=1)


def test_an_object_that_is_older_than_the_import_is_known():
    older = object.__new__(DataLoader)
    assert not is_known(older, DataLoader)
    with mock.patch.object(_instances, "_report_new"):
        _instances.install()
    assert is_known(older, DataLoader)


@on(TWO)
@thawed_afterwards()
def test_a_scaler_is_in_use_from_its_first_loss_until_it_is_dropped():
    scaler, _disabled = make_scaler(), GradScaler(enabled=False)
    if scaler is None:
        return
    gc.freeze()
    assert not scaler_in_use()
    scaler.scale(torch.ones(1))
    assert scaler_in_use()
    del scaler
    assert not scaler_in_use()


@on(TWO)
@thawed_afterwards()
def test_join_catches_up_a_frozen_scheduler_and_a_copied_scaler_that_were_never_used():
    if make_scaler() is None:
        return
    model, scaler = make_model().float(), copy.deepcopy(make_scaler())
    scaler.set_growth_interval(1)
    optimizer = sgd(model)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
    gc.freeze()
    hvd.DistributedOptimizer(optimizer, root_rank=0)
    for step in range(3 * hvd.rank()):
        optimizer.zero_grad()
        scaler.scale(model(batch(0, step).float()).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    hvd.join()
    assert (schedule.last_epoch, scaler.get_scale()) == (3, 2**19)


@on(TWO)
@thawed_afterwards()
def test_a_frozen_schedule_that_was_sized_from_the_whole_loader_is_refused():
    model, loader = make_model(), DataLoader(range(8))
    optimizer = sgd(model)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, len(loader))
    gc.freeze()
    batches = iter(hvd.prepare(model, optimizer, loader)[2])
    run_steps(Distributed(), model, optimizer, next(batches).tolist())
    schedule.step()
    with pytest.raises(ValueError, match="never reach its end"):
        run_steps(Distributed(), model, optimizer, next(batches).tolist())


@on(TWO)
@thawed_afterwards()
def test_a_checkpoint_finds_the_frozen_loader_of_a_sampler_and_copies_of_that():
    sampler = DistributedSampler(range(8), 2, hvd.rank(), shuffle=False)
    loader = DataLoader(range(8), None, sampler=sampler)
    gc.freeze()
    with shared_folder() as folder:
        checkpoint = hvd.Checkpoint(folder, sampler=sampler)
        batches = iter(loader)
        next(batches)
        checkpoint.save()
        del batches
        resumed = pickle.loads(pickle.dumps(loader))
        hvd.Checkpoint(folder, sampler=resumed.sampler).restore()
        assert list(resumed) == [*range(2 + hvd.rank(), 8, 2)]
    assert all(is_known(one, DataLoader) for one in clones_of(loader))
    assert is_known(copy.copy(hvd.prepare(DataLoader(range(8)))), DataLoader)
