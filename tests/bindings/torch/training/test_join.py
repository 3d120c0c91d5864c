"""join(): ranks with less data contribute zeros, and catch up with the others afterwards."""

import functools
import gc
import itertools
import sys
import time

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from support.ranks import TWO_HOSTS, Job, on
from support.training import (
    Distributed,
    assert_same_on_all_ranks,
    batch,
    compare,
    loss_of,
    make_model,
    make_scaler,
    raises,
    run_steps,
    sgd,
    tokens,
)

JOBS = Job(2, is_full=True), TWO_HOSTS
OPS = hvd.Average, hvd.Sum
UNEVEN = (2, 5, 3), (4, 1, 6), (0, 3, 2)  # batches by rank


def uneven_loss(world, counts, index, of_rank):
    return world.loss(lambda rank: of_rank(rank) if index < counts[rank] else None)


@on(*JOBS)
def test_every_collective_goes_on_without_the_first_rank():
    rank, size = hvd.rank(), hvd.size()
    ones = torch.ones(2 * size, 3)
    for _ in range(2):
        if rank != 0:
            assert hvd.allreduce(ones).eq((size - 1) / size).all()
            assert hvd.allreduce(ones, op=hvd.Min).eq(1).all()
            assert hvd.allreduce(-ones, op=hvd.Max).eq(-1).all()
            assert hvd.reducescatter(2 * ones, op=hvd.Product).eq(2 ** (size - 1)).all()
            assert hvd.allreduce(ones.bool(), op=hvd.Min).all()
            assert hvd.allreduce(ones, op=hvd.Adasum).eq(1).all()
            image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
            totals = hvd.grouped_allreduce([image, ones.long()], op=hvd.Sum)
            torch.testing.assert_close(totals[0], hvd.allgather(image[None]).sum(0))
            assert totals[1].eq(size - 1).all()
            assert hvd.allgather(torch.tensor([rank] * rank)).tolist() == [1, 2, 2][: 2 * size - 3]
            assert hvd.broadcast(torch.tensor(rank), 1) == 1
            assert hvd.reducescatter(ones, op=hvd.Sum).tolist() == [[size - 1] * 3] * 2
            splits = [0] + [2] * (size - 1)
            assert hvd.alltoall(ones, splits)[1].tolist() == splits
            assert hvd.allgather_object(rank) == [None, *range(1, size)]
            hvd.barrier()

            weight = torch.ones(2 * size, requires_grad=True)
            hvd.reducescatter(weight).sum().backward()
            assert weight.grad.tolist() == pytest.approx([0, 0] + [1 / size] * (2 * size - 2))
        if rank == 1:  # which ends only once every other rank has joined
            assert hvd.allreduce(ones, op=hvd.Sum).eq(1).all()
        assert hvd.join() == 1
        assert hvd.allreduce(ones, op=hvd.Sum).eq(size).all()


@on(*JOBS)
def test_what_needs_a_joined_rank_raises_and_the_job_goes_on():
    if hvd.rank() != 0:
        with raises("its root, rank 0, has called join"):
            hvd.broadcast(torch.ones(1), 0)
        with raises("must not be waiting in join"):
            hvd.broadcast_object(None, 0)
        with raises("rank 0 has called join.*, so rows from rank.* would be lost"):
            hvd.alltoall(torch.ones(hvd.size()))
        with raises("Every rank must take part"):
            hvd.add_process_set([1])
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size() - 1
    hvd.join()


@on(*JOBS)
def test_it_returns_the_last_rank_and_serves_what_was_submitted_before():
    for last in range(hvd.size()):
        handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum) if hvd.rank() != last else None
        if hvd.rank() == last:
            hvd.allreduce(torch.ones(1), name="needs the others to have joined")
            time.sleep(0.01)
            handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
        assert hvd.join(-1) == last
        assert hvd.synchronize(handle) == hvd.size()


@on(*JOBS)
def test_uneven_batches_with_a_scheduler_that_counts_steps():
    def train(world, op, epochs):
        model = make_model()
        optimizer = world.wrap(torch.optim.AdamW(model.parameters(), lr=0.05), op=op)
        phases = lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)
        schedule = lr_scheduler.SequentialLR(optimizer, phases, [3])
        for counts in epochs:
            for index in world.batches(counts):
                optimizer.zero_grad()
                loss = functools.partial(loss_of, model, step=index)
                uneven_loss(world, counts, index, loss).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
            world.join()
        assert_same_on_all_ranks(
            value for param in model.parameters() for value in optimizer.state[param].values()
        )
        return model

    for op, epochs in zip(OPS, (UNEVEN, UNEVEN[::-1]), strict=True):
        compare(functools.partial(train, op=op, epochs=epochs))


@on(*JOBS)
def test_a_scaler_catches_up_too():
    def train(world):
        model, scaler = make_model().float(), make_scaler()
        scaler.set_growth_interval(2)
        optimizer = world.wrap(sgd(model))
        for counts in UNEVEN:
            for index in world.batches(counts):
                optimizer.zero_grad()
                loss = uneven_loss(world, counts, index, lambda r: model(batch(r, 0).float()).std())
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            world.join()
        return model

    if make_scaler() is not None:
        gc.collect()
        compare(train)


@on(*JOBS)
def test_accumulation_loses_nothing_to_ranks_that_have_joined():
    def train(world, op, passes_per_step, epochs):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op, backward_passes_per_step=passes_per_step)
        for counts in epochs:
            optimizer.zero_grad()
            for index in world.batches(counts):
                loss = functools.partial(loss_of, model, step=index)
                uneven_loss(world, counts, index, loss).backward()
                if index % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=index == 2)
            world.join()
        return model

    whole_windows = (3, 9, 6), (6, 3, 0), (0, 6, 3)
    for op in OPS:
        for passes_per_step, epochs in (
            (3, whole_windows),
            (1, whole_windows[::-1]),
            (1, [(4, 9, 5), (6, 2, 1)]),
        ):
            compare(functools.partial(train, op=op, passes_per_step=passes_per_step, epochs=epochs))


@on(*JOBS)
def test_gradients_that_are_kept_across_steps_lose_nothing():
    def train(world):
        model = make_model()
        optimizer = world.wrap(torch.optim.SGD(model.parameters(), lr=0.02))
        for index in world.batches(UNEVEN[0]):
            uneven_loss(world, UNEVEN[0], index, lambda rank: loss_of(model, rank, 0)).backward()
            optimizer.step()
        world.join()
        return model

    compare(train)


@on(*JOBS)
def test_gradients_that_are_written_through_data_are_not_taken_for_kept_ones():
    def train(world):
        model = make_model()
        optimizer, params = world.wrap(sgd(model)), list(model.parameters())
        for param in params:
            param.grad = torch.zeros_like(param)
        for index in world.batches(UNEVEN[0]):
            loss = uneven_loss(world, UNEVEN[0], index, lambda rank: loss_of(model, rank, 0))
            for param, gradient in zip(params, torch.autograd.grad(loss, params), strict=True):
                param.grad.data.copy_(gradient)
            optimizer.step()
        world.join()
        return model

    compare(train)


@on(*JOBS)
def test_a_pass_before_join_counts_in_the_step_of_ranks_that_ran_none():
    def train(world):
        model = make_model()
        optimizer = world.wrap(sgd(model), root_rank=0)
        loss = world.loss(lambda rank: None if rank else loss_of(model, rank, 0))
        if loss is not None:
            loss.backward()
        if hvd.rank() != 0 or not isinstance(world, Distributed):
            optimizer.step()
        world.join()
        return model

    compare(train)


@on(*JOBS)
def test_an_accumulation_that_goes_on_after_join():
    def train(world, op, passes_per_step, logs):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op, backward_passes_per_step=passes_per_step)
        for counts in (1, 4, 2), (5, 2, 0):
            optimizer.zero_grad()
            for index in world.batches(counts):
                if logs and isinstance(world, Distributed):
                    hvd.allreduce(torch.ones(1))
                loss = functools.partial(loss_of, model, step=index)
                uneven_loss(world, counts, index, loss).backward()
                if index == 2:
                    optimizer.step()
                    optimizer.zero_grad()
            world.join()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return model

    for op, passes_per_step, logs in itertools.product(OPS, (1, 3), (False, True)):
        compare(functools.partial(train, op=op, passes_per_step=passes_per_step, logs=logs))


@on(*JOBS)
def test_a_new_optimizer_with_a_scheduler_that_holds_another_and_a_file():
    class WarmUp(lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.log, self.then = sys.stdout, lr_scheduler.ExponentialLR(optimizer, 0.5)
            super().__init__(optimizer)

        def get_lr(self):
            if self.last_epoch > 1:
                self.then.step()
            return [group["lr"] for group in self.optimizer.param_groups]

    def train(world):
        dropped = make_model(1)
        uncollected = world.wrap(sgd(dropped))
        run_steps(world, dropped, uncollected)
        if hvd.rank() == 0:
            del uncollected
            gc.collect()
        model = make_model()
        old = world.wrap(sgd(model))
        run_steps(world, model, old)
        optimizer = world.wrap(sgd(model))
        schedule = WarmUp(optimizer)
        for counts in UNEVEN[::-1]:
            for index in world.batches(counts):
                optimizer.zero_grad()
                uneven_loss(world, counts, index, lambda rank: loss_of(model, rank, 0)).backward()
                optimizer.step()
                schedule.step()
            world.join()
        return model

    compare(train)


@on(*JOBS)
def test_gradients_that_are_reduced_twice_lose_nothing_either():
    def train(world, op):
        model = make_model()
        optimizers = [world.wrap(sgd(part), op=op) for part in (model[:3], model[2:])]

        def forward(inputs):
            hidden = model[0](inputs)
            for _ in range(2):
                hidden = checkpoint(model[1:3], hidden, use_reentrant=True)
            return model[3:](hidden)

        for counts in UNEVEN:
            for index in world.batches(counts):
                model.zero_grad()
                loss = functools.partial(loss_of, forward, step=index)
                uneven_loss(world, counts, index, loss).backward()
                for optimizer in optimizers:
                    optimizer.step()
            world.join()
        return model

    for op in OPS:
        compare(functools.partial(train, op=op))


@on(*JOBS)
def test_sparse_embeddings():
    def train(world, epochs):
        torch.manual_seed(0)
        table = nn.Embedding(20, 5, sparse=True).double()
        model = nn.Sequential(table, make_model())
        sparse_adam = torch.optim.SparseAdam(list(table.parameters()), lr=0.01)
        optimizers = [world.wrap(one) for one in (sparse_adam, sgd(model[1]))]
        for counts in epochs:
            for index in world.batches(counts):
                model.zero_grad()
                loss = uneven_loss(
                    world, counts, index, lambda r, i=index: model(tokens(r, i)).std()
                )
                loss.backward()
                for optimizer in optimizers:
                    optimizer.step()
            world.join()
        return model

    for epochs in UNEVEN, UNEVEN[::-1]:
        compare(functools.partial(train, epochs=epochs))


@on(*JOBS)
def test_a_rank_with_no_optimizer_or_two_that_cannot_be_told_apart():
    gc.collect()
    models = [make_model(1), make_model(2)]
    if hvd.rank() != 0:
        optimizers = [hvd.DistributedOptimizer(sgd(model)) for model in models]
        run_steps(Distributed(), models[0], optimizers[0])
        run_steps(Distributed(), models[1], optimizers[1], range(hvd.rank()))
    hvd.join()
    weights = hvd.allgather(models[1][0].weight.detach()[None])
    assert torch.equal(weights[0], make_model(2)[0].weight)
    assert torch.equal(weights[1], weights[-1])

    if hvd.rank() == 0:
        optimizers = [hvd.DistributedOptimizer(sgd(model)) for model in models]
    with raises("rank 0 called join.* before it used 2 optimizers"):
        hvd.join()
    del optimizers
    compare(lambda world: run_steps(world, model := make_model(), world.wrap(sgd(model))))


@on(TWO_HOSTS)
def test_it_serves_the_process_sets_within_its_own():
    gc.collect()
    pair = hvd.add_process_set([0, 2])
    for process_set in pair, hvd.global_process_set:
        model = make_model()
        optimizer = hvd.DistributedOptimizer(sgd(model), process_set=pair)
        if pair.included():
            run_steps(Distributed(), model, optimizer, range(3 - hvd.rank()))
        if process_set.included():
            assert hvd.join(process_set=process_set) == 0 or process_set is not pair
        if pair.included():
            hvd.check_replicas(model, process_set=pair)
    hvd.remove_process_set(pair)
