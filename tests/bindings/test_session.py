"""What shutdown() drops, and what a program may keep across it."""

import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import roundel.torch as hvd
from roundel import _session
from roundel.torch._training import naming
from support.ranks import TWO, on


def restart():
    hvd.shutdown()
    hvd.init()


def make_optimizer(**options):
    """All of them have the same parameter names, so only the session's counters tell them apart."""
    weight = torch.nn.Parameter(torch.zeros(2))
    return weight, hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), **options)


def take_step(*pairs):
    """The mean gradient of the first weight is 1.5, that of the second 3, and so on."""
    terms = [weight.sum() * number for number, (weight, _) in enumerate(pairs, 1)]
    (sum(terms) * (hvd.rank() + 1)).backward()
    for _, optimizer in pairs:
        optimizer.step()
        optimizer.zero_grad()


@on(TWO)
def test_shutdown_drops_the_session_with_its_handles_and_process_sets():
    process_set = hvd.add_process_set([0])
    tensor = torch.ones(1)
    handle = hvd.allreduce_async_(tensor)
    hvd.allreduce(torch.ones(1))  # by its end, the one before has ended too
    kept = make_optimizer(root_rank=0)
    session, tensor = weakref.ref(_session.current), weakref.ref(tensor)
    restart()
    assert (session(), tensor(), process_set.process_set_id) == (None, None, None)
    with pytest.raises(ValueError, match="is not a handle"):
        hvd.poll(handle)
    later = hvd.allreduce_async(torch.ones(1))
    assert later > handle
    hvd.synchronize(later)
    take_step(kept)


@on(TWO)
def test_what_one_rank_has_counted_alone_ends_with_the_session():
    if hvd.rank() == 1:  # as if it had been in a job of its own, more than once
        names, weight = _session.current.names, torch.nn.Parameter(torch.zeros(2))
        naming.name_for(names, [("parameter 0", weight)], hvd.global_process_set)
        names.next_loader()
        names.session += 3
    restart()
    pair = make_optimizer()
    take_step(pair)
    assert pair[0].tolist() == [-1.5, -1.5]
    assert [batch.item() for batch in hvd.prepare(DataLoader([0, 1]))] == [hvd.rank()]


@on(TWO)
def test_optimizers_and_loaders_that_are_kept_work_beside_new_ones():
    restart()
    named, unused = make_optimizer(root_rank=0), make_optimizer()
    loader = hvd.prepare(DataLoader([0, 1]))
    restart()
    new = make_optimizer()
    take_step(named, unused, new)
    assert [weight[0].item() for weight, _ in (named, unused, new)] == [-1.5, -3, -4.5]
    assert [batch.item() for batch in loader] == [hvd.rank()]


@on(TWO)
def test_join_brings_a_kept_optimizer_and_a_new_one_up_to_date():
    kept = make_optimizer()
    restart()
    new = make_optimizer()
    if hvd.rank() == 1:
        take_step(kept, new)
    hvd.join()
    assert [kept[0][0].item(), new[0][0].item()] == [-1, -2]
    take_step(kept, new)
    assert [kept[0][0].item(), new[0][0].item()] == [-2.5, -5]
