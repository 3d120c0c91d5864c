"""What prepare() does for models, optimizers and schedules, against one plain process."""

import argparse
import copy
import gc
import io
import random

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.distributed import init_process_group
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import roundel.torch as hvd
from support.ranks import ONE, THREE, TWO, Job, on
from support.training import assert_same_on_all_ranks, make_model, no_warnings, raises, sgd

SEVERAL = THREE, Job(2, is_full=True)
DATA = torch.randn(48, 5, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def seed_all(seed):
    for seed_with in torch.manual_seed, random.seed, np.random.seed:
        seed_with(seed)


def draws():
    return [float(torch.rand((), dtype=torch.float64)), random.random(), np.random.rand()]


def everyones(values):
    return [value for own in hvd.allgather_object(values) for value in own]


def step(model, optimizer, batch, clips=False):
    optimizer.zero_grad()
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    if clips:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
    optimizer.step()


def compare(train):
    """`train(prepare, loader)` returns a model. One process has N times the batch size."""
    with no_warnings():
        model = train(hvd.prepare, DataLoader(DATA, 2))
    assert_same_on_all_ranks(model.state_dict().values())
    expected = train(lambda *objects, **_: objects, DataLoader(DATA, 2 * hvd.size()))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


class Noise(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, _index):
        return torch.tensor(draws(), dtype=torch.float64)


@on(*SEVERAL)
def test_ranks_draw_alike_until_training_starts_and_then_differently_but_repeatably():
    def train(workers):
        seed_all(0)
        model = nn.Sequential(nn.Linear(3, 64), nn.Dropout())
        model, optimizer = hvd.prepare(model, sgd(model))
        generator = torch.Generator().manual_seed(0)
        loader = hvd.prepare(DataLoader(Noise(), 2, num_workers=workers, generator=generator))
        assert len(set(everyones(draws()))) == 3
        seen = []
        for epoch in range(2):
            seed_all(epoch)
            for batch in loader:
                mask = model(batch.float()) == 0
                seen += [*batch.flatten().tolist(), *draws(), tuple(mask.flatten().tolist())]
                optimizer.step()
        return everyones(seen)

    for workers in 0, 1:
        seen = train(workers)
        assert len(set(seen)) == len(seen)
        assert train(workers) == seen
    with hvd.same_randomness():
        assert len(set(everyones(draws()))) == 3
    assert len(set(everyones(draws()))) == 3 * hvd.size()


@on(*SEVERAL)
def test_a_loop_with_no_loader_draws_differently_from_its_first_forward_pass():
    model = nn.Sequential(nn.Linear(5, 64), nn.Dropout()).double()
    model, optimizer = hvd.prepare(model, sgd(model))
    seed_all(0)
    with torch.no_grad():
        model(DATA)
    assert len(set(everyones(draws()))) == 3
    assert b"roundel" not in torch.serialization.pickle.dumps(model)
    assert len(set(everyones([tuple((model(DATA[0]) == 0).tolist())]))) == hvd.size()
    seed_all(1)
    step(model, optimizer, DATA)
    assert len(set(everyones(draws()))) == 3 * hvd.size()


@on(TWO)
def test_generators_that_differ_already_are_left_alone():
    seed_all(hvd.rank())
    expected = draws()[1:]
    seed_all(hvd.rank())
    next(iter(hvd.prepare(DataLoader(range(4)))))
    assert (draws()[1:], torch.initial_seed()) == (expected, hvd.rank())


@on(*SEVERAL)
def test_a_shuffle_that_the_ranks_slice_themselves_stays_one_shuffle():
    class Sliced(Sampler):
        def __iter__(self):
            yield from torch.randperm(12)[hvd.rank() :: hvd.size()].tolist()

    class SlicedStream(Sliced, IterableDataset):
        pass

    for loader in DataLoader(range(12), 2, sampler=Sliced()), DataLoader(SlicedStream(), 2):
        seed_all(0)
        loader = hvd.prepare(loader, split="own")
        first, second = (everyones(torch.cat(list(loader)).tolist()) for _ in range(2))
        assert sorted(first) == sorted(second) == list(range(12))
        assert first != second


@on(*SEVERAL)
def test_a_rank_that_skips_a_batch_raises_at_that_step():
    model = make_model()
    model, optimizer, loader = hvd.prepare(model, sgd(model), DataLoader(DATA, 2))
    batches = iter(loader)
    step(model, optimizer, next(batches))
    next(batches)  # which all skip
    step(model, optimizer, next(batches))
    before = copy.deepcopy(model.state_dict())
    if hvd.rank() == 1:
        next(batches)
    with raises("rank 0 is at batch 4 of pass 1 .* rank 1 is at batch 5 .*`continue`"):
        step(model, optimizer, next(batches))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@on(*SEVERAL)
def test_a_fresh_optimizer_for_a_prepared_model_is_reduced_before_it_clips():
    for keeps_old, collects in (True, False), (False, True), (False, hvd.rank() == 0):

        def train(prepare, loader, keeps_old=keeps_old, collects=collects):
            model = make_model()
            model[0].requires_grad_(False)
            head = sgd(model[2:])
            head.cycle = head
            model, head, loader = prepare(model, head, loader)
            for batch in loader:
                step(model, head, batch, clips=True)
            model[0].requires_grad_(True)
            torch.manual_seed(5 + hvd.rank() * (prepare is hvd.prepare))
            model[4] = nn.Linear(8, 1).double()
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
            head = head if keeps_old else None
            if collects:
                gc.collect(0)
            for batch in loader:
                step(model, optimizer, batch, clips=True)
            return model

        compare(train)


@on(*SEVERAL)
def test_a_fresh_optimizer_may_take_a_closure_or_be_inside_another_or_be_prepared():
    class Outer(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
            self.defaults, self.step, self.zero_grad = inner.defaults, inner.step, inner.zero_grad

    def with_closure(prepare, loader):
        model, loader = prepare(make_model(), loader)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, 2, line_search_fn="strong_wolfe")
        for batch in loader:

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = (model(batch) - 1).square().mean()
                loss.backward()
                return loss

            optimizer.step(closure)
            break
        return model

    def wrapped(prepare, loader):
        model, loader = prepare(make_model(), loader)
        optimizer = Outer(sgd(model))
        if prepare is hvd.prepare:
            hvd.DistributedOptimizer(optimizer, backward_passes_per_step=1)
        for batch in loader:
            step(model, optimizer, batch, clips=True)
        assert not hasattr(optimizer.inner, "no_sync")
        return model

    def with_head(prepare, loader):
        body, loader = prepare(make_model()[:4], loader)
        torch.manual_seed(hvd.rank() * (prepare is hvd.prepare))
        model = nn.Sequential(body, nn.Linear(8, 1).double())
        optimizer = torch.optim.SGD([{"params": one.parameters()} for one in model[::-1]], 0.1)
        for batch in loader:
            step(model, optimizer, batch)
        return model

    compare(with_closure)
    compare(with_head)
    compare(wrapped)


@on(*SEVERAL)
def test_training_that_is_not_reduced_raises_in_its_first_steps():
    def reloaded(model):
        file = io.BytesIO()
        torch.save(model, file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def update(param):
        param.data.sub_(0.1 * param.grad)
        param.grad = None

    model = make_model()
    forgotten = sgd(model)
    model, loader = hvd.prepare(model, DataLoader(DATA, 2))
    with raises("SGD is about to update a prepared model .* Pass it to prepare"):
        step(model, forgotten, next(iter(loader)))

    for other in copy.deepcopy(model), reloaded(model), nn.Linear(5, 1).double():
        optimizer, batches = sgd(other), iter(loader)
        step(other, optimizer, next(batches))
        with raises("SGD steps with gradients that have not been reduced.* A deep copy"):
            step(other, optimizer, next(batches))
    del batches
    other = copy.deepcopy(model)
    optimizer = sgd(other)
    step(other, optimizer, DATA[hvd.rank() :: 9])
    with raises("SGD steps with gradients that have not been reduced"):
        step(other, optimizer, DATA[hvd.rank() :: 9])

    model, log_alpha = make_model(), torch.zeros(1, requires_grad=True)
    optimizers = hvd.prepare(model, sgd(model))[1], torch.optim.SGD([log_alpha], 0.1)
    log_alpha.grad = torch.tensor([1.0 + hvd.rank()])
    optimizers[1].step()
    step(model, optimizers[0], DATA)
    with raises("SGD steps with gradients that have not been reduced"):
        optimizers[1].step()

    for has_optimizer in False, True:
        model = make_model()
        _kept = hvd.prepare(model, *[sgd(model)] * has_optimizer)
        model[4].weight.register_post_accumulate_grad_hook(update)
        model(DATA[hvd.rank()]).backward()
        with raises("updated by hand, or in a backward hook"):
            model(DATA[hvd.rank()]).backward()


@on(*SEVERAL)
def test_optimizers_that_step_in_backward_hooks_are_right_or_raise():
    def train(prepare, loader):
        model, loader = prepare(make_model(), loader)
        optimizers = {param: torch.optim.SGD([param], 0.1) for param in model.parameters()}

        def update(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        for param in optimizers:
            param.register_post_accumulate_grad_hook(update)
        for batch in loader:
            model(batch).square().mean().backward()
        return model

    compare(train)


@on(TWO)
def test_local_optimizers_that_do_no_harm_are_let_be():
    def train(prepare, loader):
        model = make_model()
        model, optimizer, loader = prepare(model, sgd(model), loader)
        for batch in loader:
            inner = copy.deepcopy(model)
            adapting = sgd(inner)
            for _ in range(3):
                step(inner, adapting, batch)
            step(model, optimizer, batch)
        return model

    compare(train)
    for batch in hvd.prepare(DataLoader(DATA[:6], 2), evaluation=True):
        inner = make_model()
        adapting = sgd(inner)
        for _ in range(3):
            step(inner, adapting, batch)


@on(TWO)
def test_one_rank_may_train_a_model_alone_and_later_all_the_same_one():
    def train(seed):
        model = make_model(seed)
        optimizer = sgd(model)
        for _ in range(3):
            step(model, optimizer, DATA)
        return model

    hvd.prepare(make_model())
    if hvd.rank() == 0:
        train(1)
    hvd.barrier()
    assert_same_on_all_ranks(train(2).parameters())
    hvd.shutdown()  # which drops the checksums that are left in flight
    hvd.init()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(5), nn.Linear(5, 1)
        self.register_buffer("saved", None)
        self.register_buffer("unsaved", torch.zeros(5), persistent=False)
        self.double()

    def forward(self, batch):
        self.saved, self.unsaved = batch.sum(0), batch.sum(0)
        return self.linear(self.norm(batch))


@on(*SEVERAL)
def test_buffers_are_the_same_on_all_ranks_between_steps():
    rank, size = hvd.rank(), hvd.size()
    for options in {}, {"op": hvd.Adasum}, {"shard": True}, {"split": "contiguous"}:
        model, frozen, alone = Stateful(), nn.BatchNorm1d(5).eval(), nn.BatchNorm1d(5).double()
        frozen.running_mean.copy_(torch.arange(5) / 7)
        teacher = hvd.prepare(Stateful())
        model, optimizer, loader, _ = hvd.prepare(
            model, sgd(model), DataLoader(DATA, 4), frozen, **options
        )
        variance = torch.ones(5, dtype=torch.float64)
        for batch in loader:
            teacher(batch)
            step(model, optimizer, batch)
            batches = hvd.allgather(batch[None])
            alone(batches.flatten(0, 1))
            variance = variance.lerp(batches.var(1).mean(0), 0.1)
            for one in model, teacher:
                torch.testing.assert_close(one.norm.running_mean, alone.running_mean)
                torch.testing.assert_close(one.norm.running_var, variance)
                assert_same_on_all_ranks(one.norm.buffers())
            assert torch.equal(model.saved, batches[rank if "split" in options else 0].sum(0))
            assert torch.equal(model.unsaved, batch.sum(0))
        assert torch.equal(frozen.running_mean, torch.arange(5) / 7)

    model = Stateful()
    model, optimizer, loader = hvd.prepare(model, sgd(model), DataLoader(DATA, 4))
    step(model, optimizer, next(iter(loader)))
    for _ in range(rank):  # so rank 0 has joined before the others go on
        step(model, optimizer, DATA[:4])
    hvd.join()
    assert_same_on_all_ranks(model.state_dict().values())
    assert model.norm.num_batches_tracked == size
    share = 1 - 0.9 ** (size - 1)
    expected = DATA[: 4 * size].mean(0) * 0.1 * (1 - share) + DATA[:4].mean(0) * share
    torch.testing.assert_close(model.norm.running_mean, expected)


def follow_schedule(make, passes=True, is_late=False, every=1):
    """Returns the last learning rate. `make` gets the optimizer and the number of steps."""
    model, loader = make_model(), DataLoader(DATA, 2)
    optimizer = sgd(model)
    early = [] if is_late else [make(optimizer, 3 * len(loader) // every)]
    loader = hvd.prepare(model, optimizer, loader, *early * passes)[2]
    schedule = make(optimizer, 3 * len(loader) // every) if is_late else early[0]
    count = 0
    for _ in range(3):
        for number, batch in enumerate(loader, 1):
            if number % every == 0:
                step(model, optimizer, batch)
                count += 1
                schedule.step_update(count) if hasattr(schedule, "step_update") else schedule.step()
    return optimizer.param_groups[0]["lr"]


@on(TWO, Job(3, is_full=True))
def test_any_librarys_schedule_that_was_sized_from_the_whole_loader_is_refused():
    from timm.scheduler import CosineLRScheduler
    from transformers.optimization import get_linear_schedule_with_warmup

    def warmed_up(optimizer, steps):
        warm_up = lr_scheduler.LinearLR(optimizer, 0.1, 1, 5)
        rest = lr_scheduler.CosineAnnealingLR(optimizer, steps - 5)
        return lr_scheduler.SequentialLR(optimizer, [warm_up, rest], [5])

    for make in (
        lr_scheduler.CosineAnnealingLR,
        lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda at: 1 - at / steps),
        lambda optimizer, steps: get_linear_schedule_with_warmup(optimizer, 2, steps),
        lambda optimizer, steps: CosineLRScheduler(optimizer, steps, t_in_epochs=False),
        warmed_up,
    ):
        with pytest.raises(ValueError, match=r"never reach its end. Make the scheduler after"):
            follow_schedule(make)
        assert follow_schedule(make, is_late=True) == pytest.approx(0, abs=1e-12)
    model = hvd.prepare(make_model())
    optimizer = sgd(model)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 24)
    batches = iter(hvd.prepare(DataLoader(DATA, 2)))
    step(model, optimizer, next(batches))
    schedule.step()
    with pytest.raises(ValueError, match="never reach its end"):
        step(model, optimizer, next(batches))
    for options in {"passes": False}, {"every": 4}:
        with pytest.raises(ValueError, match="CosineAnnealingLR is stepped at each batch"):
            follow_schedule(lr_scheduler.CosineAnnealingLR, **options)


@on(*SEVERAL)
def test_a_schedule_of_a_fixed_number_of_steps_is_left_as_it_is():
    steps = 3 * 24 // hvd.size()
    for passes in True, False:
        rate = follow_schedule(lambda one, _: lr_scheduler.LinearLR(one, 1, 0, 100), passes)
        assert rate == pytest.approx(0.02 * (1 - steps / 100))
    options = argparse.Namespace(warm_up=100, unused=72)
    rate = follow_schedule(
        lambda one, _: lr_scheduler.LambdaLR(one, lambda at: at / options.warm_up)
    )
    assert rate == pytest.approx(0.02 * steps / 100)


@on(*SEVERAL)
def test_pytorchs_sync_batch_norm_is_synchronised():
    def train(prepare, loader):
        norm = nn.SyncBatchNorm if prepare is hvd.prepare else nn.BatchNorm1d
        model = nn.Sequential(*make_model()[:2], norm(8).double(), *make_model()[2:])
        model, optimizer, loader = prepare(model, sgd(model), loader)
        for batch in loader:
            step(model, optimizer, batch)
        return model

    compare(train)


@on(TWO, Job(3, is_full=True))
def test_a_metrics_library_sees_all_ranks_samples():
    from torchmetrics import MeanMetric, SumMetric
    from torchmetrics.retrieval import RetrievalMRR

    mean, listing, alone = MeanMetric(), RetrievalMRR(), RetrievalMRR(sync_on_compute=False)
    count, whole, own = SumMetric(), SumMetric(), SumMetric()
    for batch in hvd.prepare(DataLoader(range(6)), evaluation=True):
        count.update(len(batch))
    whole.update(torch.arange(6))
    own.update(hvd.rank())
    assert [one.compute() for one in (count, whole, own)] == [6, 15, sum(range(hvd.size()))]
    data = torch.arange(7.0)  # which leaves the ranks different numbers of batches
    for batch in hvd.prepare(DataLoader(data), evaluation=True):
        mean.update(batch)
        listing.update(batch, batch % 3 == 1, batch.long() % 2)
    assert (mean.compute(), listing.compute()) == (3, alone(data, data % 3 == 1, data.long() % 2))


@on(TWO)
def test_a_program_may_make_its_own_group_before_or_after():
    hvd.prepare(DataLoader(DATA))
    init_process_group("gloo", "roundel://")
    own = distributed.group.WORLD
    hvd.prepare(DataLoader(DATA))
    assert (distributed.group.WORLD, distributed.get_backend()) == (own, "gloo")
    total = torch.ones(1)
    distributed.all_reduce(total)
    assert total == 2
    with pytest.raises((ValueError, RuntimeError), match="twice"):
        init_process_group("gloo", "roundel://")
    distributed.destroy_process_group()


@on(ONE, TWO, THREE)
def test_average_loss_is_the_mean_over_all_ranks_tokens_with_accumulation_too():
    lengths = torch.tensor([0, 0, 5, 1, 1, 4, 2, 0, 5, 5, 0, 1])
    mask = torch.arange(5) < lengths[:, None]

    def total_of(model, rows):
        return (model(DATA[rows]) * DATA[rows] - 1).square()[mask[rows]].sum()

    model, expected = make_model(), make_model()
    mean = total_of(expected, torch.arange(12)) / mask.sum()
    mean.backward()
    model, optimizer = hvd.prepare(model, sgd(model))
    own = torch.arange(12).chunk(hvd.size())[hvd.rank()]
    for passes in 1, 2:
        optimizer.zero_grad()
        losses = [
            hvd.average_loss(total_of(model, rows), mask[own].sum()) for rows in own.chunk(passes)
        ]
        for loss in losses:
            loss.backward()
        torch.testing.assert_close(sum(losses), mean)
        gradients = [[param.grad for param in one.parameters()] for one in (model, expected)]
        torch.testing.assert_close(*gradients)
    assert hvd.average_loss(torch.zeros(()), 0) == 0
    with pytest.raises(ValueError, match='reduction="sum"'):
        hvd.average_loss(torch.ones(3), 3)
