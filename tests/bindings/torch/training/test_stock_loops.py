"""Loops as people write them: each gives the result of one process, or raises on every rank."""

import contextlib
import copy
import functools
import io
import os
import pickle
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from roundel._compat import torch as compat
from roundel.torch._training.packing import Packer
from roundel.torch._training.watch import Watch
from support.ranks import THREE, Job, on
from support.training import (
    Alone,
    Distributed,
    adasum,
    assert_same_on_all_ranks,
    backward,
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

JOBS = Job(2, is_full=True), THREE
OPS = hvd.Average, hvd.Sum


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@contextlib.contextmanager
def sent_buckets():
    """Yields a function that lists the tensors of each bucket so far."""
    buckets, pack = [], Packer.pack

    def spy(*arguments):
        buckets.append(pack(*arguments))
        return buckets[-1]

    with mock.patch.multiple(Packer, pack=spy, is_always_needed=lambda *_: True):
        yield buckets.copy


def elements_in(buckets):
    return sum(tensor.numel() for bucket in buckets for tensor in bucket)


@on(*JOBS)
def test_a_resume_with_a_scheduler_made_before_or_after_wrapping():
    def start(world, is_before):
        model = make_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        if not is_before:
            world.wrap(optimizer)
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        if is_before:
            world.wrap(optimizer)
        return model, optimizer, schedule

    def train(world, is_before):
        saved = None
        for steps in range(4), range(4, 8):
            model, optimizer, schedule = parts = start(world, is_before)
            for part, state in zip(parts, pickle.loads(saved) if saved else (), strict=False):
                part.load_state_dict(state)
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # such as PyTorch's about the order of the steps
                for step in steps:
                    run_steps(world, model, optimizer, [step])
                    schedule.step()
            saved = pickle.dumps([part.state_dict() for part in parts])
        return model

    for is_before in True, False:
        compare(functools.partial(train, is_before=is_before))


@on(*JOBS)
def test_an_optimizer_with_state_a_constructor_and_a_step_of_its_own():
    class Centring(torch.optim.SGD):
        def __init__(self, model, *, strength):
            super().__init__(model.parameters(), lr=0.02, momentum=0.9)
            self.strength, self.op = strength, "its own"

        def step(self, closure=None):
            for param in self.param_groups[0]["params"]:
                param.grad -= self.strength * param.grad.mean()
            return super().step(closure)

    def train(world):
        model = make_model()
        sgd(model)  # which makes the base class's step() run the hooks too
        optimizer = Centring(model, strength=0.5)
        run_steps(Alone(), model, optimizer)
        assert world.wrap(optimizer).op == "its own"
        return run_steps(world, model, optimizer)

    compare(train)


@on(*JOBS)
def test_an_optimizer_that_wraps_another_and_skips_its_base_constructor():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

        def step(self, closure=None):
            return self.inner.step(closure)

    def train(world):
        model = make_model()
        optimizer = Lookahead(sgd(model))
        schedule = lr_scheduler.StepLR(optimizer, 1)
        world.wrap(optimizer, backward_passes_per_step=2, root_rank=0)
        for step in range(3):
            model.zero_grad()
            backward(world, model, step)
            optimizer.step()
            schedule.step()
        return model

    compare(train)


@on(*JOBS)
def test_horovods_idiom_reduces_once():
    def train(world, op, passes, skips):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op, backward_passes_per_step=2)
        for step in range(3):
            optimizer.zero_grad()
            for index in range(passes):
                backward(world, model, 10 * step + index)
            optimizer.synchronize()
            clip(model)
            if skips:
                model[0].bias.grad = model[0].bias.grad / 2
            with optimizer.skip_synchronize() if skips else contextlib.nullcontext():
                optimizer.step()
        return model

    size = elements_in([make_model().parameters()])
    for op in OPS:
        for passes, skips in (2, True), (1, True), (2, False):
            with sent_buckets() as sent, warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                compare(functools.partial(train, op=op, passes=passes, skips=skips))
            assert elements_in(sent()) == 3 * size
            text = "optimizer.step() called without optimizer.skip_synchronize()"
            assert [text in str(one.message) for one in caught] == [True] * (not skips)


@on(*JOBS)
def test_synchronize_on_one_rank_only_and_with_a_scaler():
    def train(world, passes):
        model = make_model().float()
        optimizer, scaler = world.wrap(sgd(model), backward_passes_per_step=2), make_scaler()

        def loss(rank, step):
            blow_up = float("inf") if (rank, step, passes) == (1, 1, 2) else 1
            return model(batch(rank, step).float()).square().mean() * blow_up

        for step in range(4):
            optimizer.zero_grad()
            for _ in range(passes):
                scaler.scale(world.loss(functools.partial(loss, step=step))).backward()
            if hvd.rank() == 1 or passes == 1:
                optimizer.synchronize()
            scaler.unscale_(optimizer)
            clip(model)
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
            scaler.update()
        return model

    if make_scaler() is not None:
        for passes in 1, 2:
            compare(functools.partial(train, passes=passes))


@on(*JOBS)
def test_no_sync_sends_nothing_until_the_pass_after_it():
    def train(world, op):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op)
        for step, passes in enumerate([3, 1, 4]):
            optimizer.zero_grad()
            for index in range(passes):
                with optimizer.no_sync() if index < passes - 1 else contextlib.nullcontext():
                    backward(world, model, 10 * step + index)
            clip(model)
            optimizer.step()
        optimizer.zero_grad()
        with optimizer.no_sync():
            backward(world, model, 99)
            optimizer.step()
        return model

    for op in OPS:
        with sent_buckets() as sent:
            compare(functools.partial(train, op=op))
        assert elements_in(sent()) == 4 * elements_in([make_model().parameters()])


@on(*JOBS)
def test_an_epoch_that_ends_part_way_through_an_accumulation():
    def train(world, before_step, steps_at_end=True, op=hvd.Average):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op, backward_passes_per_step=3)
        for epoch in range(2):
            optimizer.zero_grad()
            for index in range(5):
                backward(world, model, 10 * epoch + index)
                if index == 2 or (index == 4 and steps_at_end):
                    before_step(model, index % 3 + 1)
                    optimizer.step()
                    optimizer.zero_grad()
        return model

    def divide(model, passes):
        for param in model.parameters():
            param.grad /= passes

    def clip_loosely(model, _passes):
        nn.utils.clip_grad_norm_(model.parameters(), 1000)

    compare(functools.partial(train, before_step=divide))
    compare(functools.partial(train, before_step=clip_loosely))
    compare(functools.partial(train, before_step=lambda m, _: clip(m), steps_at_end=False))
    for options in (
        {"before_step": lambda model, _: clip(model)},
        {"before_step": lambda model, _: [p.grad.data.clamp_(-1, 1) for p in model.parameters()]},
        {"before_step": clip_loosely, "op": hvd.Sum},
    ):
        with raises("part-way through an accumulation"):
            train(Distributed(), **options)


@on(*JOBS)
def test_each_rank_divides_in_place_by_a_large_count_of_its_own():
    def train(world):
        model = make_model().float()
        optimizer = world.wrap(sgd(model), backward_passes_per_step=2)
        counts, is_alone = (257, 4099, 99991), isinstance(world, Alone)

        def loss(rank):
            return 1e4 * model(batch(rank, 0).float()).mean() / (counts[rank] if is_alone else 1)

        world.loss(loss).backward()
        for param in () if is_alone else model.parameters():
            param.grad /= counts[hvd.rank()]
        optimizer.step()
        return model

    compare(train)


@on(*JOBS)
def test_clipping_part_way_raises_though_its_factor_is_a_large_whole_number():
    for dtype in torch.float32, torch.bfloat16:
        for norms in (300, 320, 352), (0.5, 300, 0.5):
            weight = torch.zeros(1, dtype=dtype, requires_grad=True)
            optimizer = torch.optim.SGD([weight], lr=1)
            hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2)
            (weight * norms[hvd.rank()]).sum().backward()
            nn.utils.clip_grad_norm_([weight], 1.0)
            with raises("part-way through an accumulation"):
                optimizer.step()


@on(*JOBS)
def test_gradients_that_are_cleared_through_data_are_not_copied():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    with mock.patch.object(Watch, "keep_copy") as keep_copy:
        for step in range(3):
            backward(Distributed(), model, step)
            optimizer.step()
            for param in model.parameters():
                param.grad.data.zero_()
    keep_copy.assert_not_called()


@on(*JOBS)
def test_a_last_pass_without_a_sync_on_the_rank_that_ran_the_most():
    def train(world, op):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op)
        for index in range(3):
            own = world.loss(lambda r, i=index: loss_of(model, r, i) if r == 1 or i == 0 else None)
            with optimizer.no_sync() if index == 2 else contextlib.nullcontext():
                if own is not None:
                    own.backward()
        optimizer.step()
        return model

    for op in OPS:
        compare(functools.partial(train, op=op))


@on(*JOBS)
def test_a_usual_backward_pass_runs_no_python_of_ours():
    def calls_in(action):
        files = []
        sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename))
        try:
            action()
        finally:
            sys.setprofile(None)
        return [file for file in files if file.startswith(os.path.dirname(hvd.__file__))]

    model = make_model()
    optimizer = hvd.DistributedOptimizer(sgd(model), groups=2)
    run_steps(Distributed(), model, optimizer, range(2))
    optimizer.zero_grad()
    calls = calls_in(loss_of(model, hvd.rank(), 0).backward)
    assert calls == [] or compat.storage_use_count is None  # then each gradient is copied
    assert calls_in(optimizer.step) != []


@on(*JOBS)
def test_changes_between_the_passes_of_an_accumulation():
    def train(world, between):
        model = make_model()
        optimizer = world.wrap(sgd(model), backward_passes_per_step=2)
        backward(world, model, 99)
        optimizer.zero_grad(set_to_none=False)
        backward(world, model, 0)
        between(model)
        backward(world, model, 1)
        clip(model)
        optimizer.step()
        return model

    compare(functools.partial(train, between=lambda m: [p.grad.mul_(0.3) for p in m.parameters()]))
    with raises("part-way through an accumulation"):
        train(Distributed(), clip)


@on(*JOBS)
def test_clipping_and_a_scaler_after_different_numbers_of_passes():
    def train(world, op):
        model, scaler = make_model().float(), make_scaler()
        optimizer = world.wrap(sgd(model), op=op)

        def loss(rank, step, index):
            has_batch = index <= (rank + step) % hvd.size()
            return model(batch(rank, index).float()).square().mean() if has_batch else None

        for step in range(3):
            optimizer.zero_grad()
            for index in range(hvd.size()):
                own = world.loss(functools.partial(loss, step=step, index=index))
                if own is not None:
                    (scaler.scale(own) if scaler else own).backward()
            if scaler:
                scaler.unscale_(optimizer)
            clip(model)
            scaler.step(optimizer) if scaler else optimizer.step()
            if scaler:
                scaler.update()
        return model

    for op in OPS:
        compare(functools.partial(train, op=op))


@on(*JOBS)
def test_an_overflow_on_one_rank_part_way_through_an_accumulation_raises():
    for is_fused in (True, False) if make_scaler() else ():
        model, scaler = make_model().float(), make_scaler()
        optimizer = torch.optim.AdamW(model.parameters(), fused=is_fused)
        hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2, root_rank=0)
        blow_up = 1 if hvd.rank() else float("inf")
        scaler.scale(model(batch(0, 0).float()).sum() * blow_up).backward()
        with raises("GradScaler") if is_fused or hvd.rank() else contextlib.nullcontext():
            scaler.step(optimizer)
        hvd.barrier()  # where the rank that skipped its step goes next
        assert all(param.isfinite().all() for param in model.parameters())
    hvd.shutdown()  # a round is still in flight
    hvd.init()


@on(*JOBS)
def test_a_layer_frozen_part_way_and_each_ranks_own_divisor():
    def train(world, op):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op, backward_passes_per_step=3)
        is_alone = isinstance(world, Alone)
        for step in range(2):
            world.loss(
                lambda r, s=step: loss_of(model, r, s) / (r + 2 if is_alone else 1)
            ).backward()
            model[0].requires_grad_(False)
        for param in () if is_alone else model.parameters():
            param.grad = param.grad / (hvd.rank() + 2)
        optimizer.step()
        return model

    for op in OPS:
        compare(functools.partial(train, op=op))


@on(*JOBS)
def test_a_closure_with_no_loss_on_one_rank_and_groups_in_any_order():
    def train(world):
        model = make_model()
        params = list(model.parameters())[:: 1 if hvd.rank() == 0 else -1]
        optimizer = torch.optim.Adam(params)
        run_steps(Alone(), model, optimizer)
        world.wrap(optimizer, model.named_parameters(), root_rank=0)

        def closure():
            optimizer.zero_grad()
            loss = world.loss(lambda rank: loss_of(model, rank, 0) if rank else None)
            if loss is not None:
                loss.backward()
            return loss

        losses.append(optimizer.step(closure))
        return model

    losses = []
    compare(train)
    torch.testing.assert_close(*losses)


@on(*JOBS)
def test_a_rank_that_starts_its_step_again_by_itself_raises():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(sgd(model), root_rank=0)
    backward(Distributed(), model, 0)
    if hvd.rank() == 0:
        optimizer.zero_grad()
        with raises("not in the same step"):
            backward(Distributed(), model, 1)
    else:
        with raises("shut down"):
            optimizer.step()
    hvd.shutdown()
    hvd.init()


@on(*JOBS)
def test_the_count_of_passes_can_change_and_starts_again_after_a_load():
    def train(world):
        model = make_model()
        optimizer = world.wrap(sgd(model), backward_passes_per_step=2)
        for step, passes in enumerate([3, 1, 2]):
            optimizer.set_backward_passes_per_step(passes)
            backward(world, model, 99)
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.zero_grad(set_to_none=False)
            for index in range(passes):
                backward(world, model, 10 * step + index)
            clip(model)
            optimizer.step()
        assert isinstance(world, Alone) or optimizer.backward_passes_per_step == 2
        return model

    compare(train)


@on(*JOBS)
def test_a_closures_loss_is_averaged_and_runs_after_the_programs_own_hook():
    model, events = make_model(), []
    optimizer = hvd.DistributedOptimizer(sgd(model))
    optimizer.register_step_pre_hook(lambda *_: events.append("hook"))
    mean = Alone().loss(lambda rank: loss_of(model, rank, 0)).item()

    def closure():
        events.append("closure")
        loss = loss_of(model, hvd.rank(), 0)
        loss.backward()
        return loss.item()

    assert optimizer.step(closure) == pytest.approx(mean, rel=1e-12)
    # Before PyTorch 2.4, an earlier test's torch.compile has stripped all optimizers of hooks.
    plain, hooks = sgd(make_model()), []
    plain.register_step_pre_hook(lambda *_: hooks.append("hook"))
    plain.step()
    assert events == [*hooks, "closure"]


@on(*JOBS)
def test_a_gan_with_a_gradient_penalty_and_unnamed_parameters():
    def train(world):
        torch.manual_seed(1)
        generator = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 5)).double()
        critic = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        adams = [world.wrap(torch.optim.Adam(net.parameters())) for net in (generator, critic)]

        def penalised(rank, step):
            real = batch(rank, step).requires_grad_()
            score = critic(real).mean()
            (slope,) = torch.autograd.grad(score, real, create_graph=True)
            return slope.square().sum() - score

        for step in range(3):
            critic.zero_grad()
            world.loss(functools.partial(penalised, step=step)).backward()
            world.loss(
                lambda r, s=step: critic(generator(batch(r, s)).detach()).exp().mean()
            ).backward()
            adams[1].step()
            for param in critic.parameters():
                param.data.clamp_(-0.3, 0.3)
            generator.zero_grad()
            world.loss(lambda r, s=step: -critic(generator(batch(r, s))).mean()).backward()
            adams[0].step()
        return nn.ModuleList([generator, critic])

    compare(train)


@on(*JOBS)
def test_tied_weights_under_either_kind_of_checkpointing():
    def train(world, is_reentrant):
        model = make_model()
        model.insert(4, nn.Linear(8, 8).double())
        model[4].weight = model[2].weight
        optimizer = world.wrap(sgd(model), model.named_parameters())

        def forward(inputs):
            hidden = checkpoint(model[1:3], model[0](inputs), use_reentrant=is_reentrant)
            return checkpoint(model[3:], hidden, use_reentrant=is_reentrant)

        run_steps(world, forward, optimizer)
        return model

    for is_reentrant in True, False:
        compare(functools.partial(train, is_reentrant=is_reentrant))


@on(*JOBS)
def test_a_compiled_model_step_or_whole_iteration():
    def train(world, part):
        torch._dynamo.reset()
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        world.wrap(optimizer, backward_passes_per_step=1 + (part != "iteration"))

        def compiled(function, name):
            is_wanted = name == part and isinstance(world, Distributed)
            return torch.compile(function, backend="aot_eager") if is_wanted else function

        forward, step = compiled(model, "model"), compiled(optimizer.step, "step")

        def iterate(inputs):
            optimizer.zero_grad()
            loss = forward(inputs).square().mean()
            loss.backward()
            step()
            return hvd.allreduce(loss.detach())

        for index in range(3):
            ranks = [hvd.rank()] if isinstance(world, Distributed) else range(hvd.size())
            compiled(iterate, "iteration")(torch.cat([batch(rank, index) for rank in ranks]))
        return model

    for part in "model", "step", "iteration":
        compare(functools.partial(train, part=part))


@on(*JOBS)
def test_options_that_change_only_how_gradients_travel():
    def train(world, make_options):
        model = make_model()
        model[0].bias.requires_grad_(False)
        optimizer = world.wrap(sgd(model), **make_options(model))
        return run_steps(world, model, optimizer)

    def shapes_sent(make_options):
        with sent_buckets() as sent:
            compare(functools.partial(train, make_options=make_options))
        return {tuple(tensor.numel() for tensor in bucket) for bucket in sent()}

    assert shapes_sent(lambda _: {"groups": 2}) == {(40, 64, 8), (8, 1)}
    with pytest.deprecated_call():
        assert shapes_sent(lambda _: {"num_groups": 9}) == {(40,), (64,), (8,), (1,)}
    assert (1, 40) in shapes_sent(lambda m: {"groups": [[m[4].bias, *m[0].parameters()]]})
    shapes_sent(lambda _: {"gradient_predivide_factor": 3.0})


@on(*JOBS)
def test_compression_rounds_each_ranks_gradient_and_the_mean():
    for compression, dtype in (
        (hvd.Compression.fp16, torch.half),
        (hvd.Compression.bf16, torch.bfloat16),
    ):
        used, unused, large = params = [torch.zeros(50, requires_grad=True) for _ in range(3)]
        optimizer = torch.optim.SGD(params, lr=1)
        hvd.DistributedOptimizer(optimizer, None, compression)
        slopes = torch.rand(hvd.size(), 50, generator=torch.Generator().manual_seed(0))
        with sent_buckets() as sent:
            (used @ slopes[hvd.rank()] + large.sum() * 40000).backward()
        assert {tensor.dtype for bucket in sent() for tensor in bucket} == {dtype}
        mean = slopes.to(dtype).double().mean(0)
        torch.testing.assert_close(
            used.grad.double(), mean, rtol=torch.finfo(dtype).eps / 2, atol=0
        )
        assert torch.equal(used.grad, used.grad.to(dtype).float())
        assert torch.equal(large.grad, torch.full([50], 40000.0).to(dtype).float())
        assert unused.grad is None
        optimizer.step()


@on(*JOBS)
def test_sparse_embeddings():
    def train(world, op, sparse_as_dense, kind):
        torch.manual_seed(0)
        tables = nn.ModuleList(nn.Embedding(20, 5, sparse=True) for _ in range(3)).double()
        model = make_model()
        optimizers = [
            world.wrap(one, op=op, sparse_as_dense=sparse_as_dense)
            for one in (kind(list(tables.parameters()), lr=0.01), sgd(model))
        ]

        def loss(rank, step):
            rows = tables[0](tokens(rank, step))
            if rank == step % 3:
                rows = rows + tables[1](tokens(rank, 9))
            return model(rows).square().mean()

        for step in range(4):
            for optimizer in optimizers:
                optimizer.zero_grad()
            for index in range(1 + step % 2):
                world.loss(functools.partial(loss, step=step + index)).backward()
            assert tables[0].weight.grad.is_sparse
            assert tables[2].weight.grad is None
            for optimizer in optimizers:
                optimizer.step()
        return nn.ModuleList([tables, model])

    for op, sparse_as_dense, kind in (
        (hvd.Average, False, torch.optim.SparseAdam),
        (hvd.Sum, False, torch.optim.SGD),
        (hvd.Average, True, torch.optim.Adagrad),
    ):
        compare(functools.partial(train, op=op, sparse_as_dense=sparse_as_dense, kind=kind))


@on(*JOBS)
def test_a_sparse_total_of_one_row_can_be_added_to():
    def train(world):
        torch.manual_seed(0)
        table = nn.Embedding(20, 5, sparse=True).double()
        optimizer = world.wrap(torch.optim.SGD(table.parameters(), lr=0.1))
        world.loss(lambda rank: table(tokens(0, 0)[: int(rank == 0)]).sum()).backward()
        optimizer.zero_grad(set_to_none=False)
        world.loss(lambda rank: table(tokens(rank, 1)).sum()).backward()
        optimizer.step()
        return table

    compare(train)


@on(*JOBS)
def test_a_table_that_is_sparse_on_some_ranks_or_steps_and_dense_or_skipped_on_others():
    def train(world):
        torch.manual_seed(0)
        table = nn.Embedding(20, 5, sparse=True).double()
        optimizer = world.wrap(torch.optim.SGD(table.parameters(), lr=0.1))

        def loss(rank, step):
            if (rank, step) == (0, 5):
                return None
            tied = table.weight.square().mean() if (rank, step) in ((1, 0), (0, 3)) else 0
            return table(tokens(rank, step)).sin().mean() + tied

        for step in range(7):
            optimizer.zero_grad()
            if (own := world.loss(functools.partial(loss, step=step))) is not None:
                own.backward()
            optimizer.step()
            assert table.weight.grad.is_sparse == (step not in (0, 3))
        return table

    with sent_buckets() as sent:
        compare(train)
    assert elements_in(sent()) == 3 * 100  # until it has been seen to be sparse, and once again


@on(*JOBS)
def test_adasum_combines_the_ranks_own_updates():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(sgd(model), op=hvd.Adasum)
    twins = [make_model() for _ in range(hvd.size())]
    optimizers = list(map(sgd, twins))
    for step in range(3):
        run_steps(Distributed(), model, optimizer, [step])
        starts = copy.deepcopy(twins[0].state_dict())
        for rank, twin in enumerate(twins):
            twin.zero_grad()
            loss_of(twin, rank, step).backward()
            optimizers[rank].step()
        ends = {
            name: start + adasum([twin.state_dict()[name] - start for twin in twins])
            for name, start in starts.items()
        }
        for twin in twins:
            twin.load_state_dict(ends)
    torch.testing.assert_close(model.state_dict(), ends)
    assert_same_on_all_ranks(model.parameters())


@on(*JOBS)
def test_learning_rates_that_come_to_differ_raise_before_the_step():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for local_loss in 2, 3 if hvd.rank() == 1 else 1:
        run_steps(Distributed(), model, optimizer)
        plateau.step(local_loss)
    before = copy.deepcopy(model.state_dict())
    with raises(r"different learning rates.*rank 0 has \[0.02\], and rank 1 has \[0.002\]"):
        run_steps(Distributed(), model, optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    hvd.broadcast_optimizer_state(optimizer, 0)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.5 + hvd.rank())
    with raises(r"rank 1 has \[1.5\]"):
        optimizer.step()


@on(*JOBS)
def test_a_ranks_own_change_to_reduced_gradients_raises_unless_it_is_synchronized():
    def train(world, change, then=lambda optimizer: None):
        model = make_model()
        optimizer = world.wrap(sgd(model))
        run_steps(world, model, optimizer, range(2))
        backward(world, model, 2)
        change(world, model)
        then(optimizer)
        with optimizer.skip_synchronize():
            optimizer.step()
        return model

    def add_own_term(world, model):
        model[0].bias.grad += world.loss(lambda rank: batch(rank, 7)[0, 0])

    def drop_on_one_rank(_world, model):
        if hvd.rank() == 1:
            model.zero_grad()

    def log_norm_on_one_rank(_world, model):
        if hvd.rank() == 1:
            nn.utils.clip_grad_norm_(model.parameters(), float("inf"))

    for change in add_own_term, drop_on_one_rank:
        with raises("changed after backward"):
            train(Distributed(), change)
    compare(functools.partial(train, change=log_norm_on_one_rank))
    compare(functools.partial(train, change=add_own_term, then=lambda one: one.synchronize()))


@on(*JOBS)
def test_whatever_else_makes_the_weights_drift_raises():
    model = make_model()
    optimizer = sgd(model)
    if hvd.rank() == 0:
        run_steps(Alone(), model, optimizer)  # as a checkpoint that only it has loaded
    hvd.broadcast_parameters(model.state_dict(), 0)
    with raises("after step 1, '0.weight' on rank 1 differs from rank 0's"):
        run_steps(
            Distributed(), model, hvd.DistributedOptimizer(optimizer, model.named_parameters())
        )

    with mock.patch("roundel._core.replica_check_steps", return_value=6):
        model = make_model()
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    run_steps(Distributed(), model, optimizer, range(7))
    model[4].bias.data += hvd.rank() == 1
    with raises("after step 12, '4.bias' on rank 1 differs"):
        run_steps(Distributed(), model, optimizer, range(5))


@on(*JOBS)
def test_a_difference_of_rounding_is_mended_with_a_warning():
    def train(world):
        model = make_model()
        optimizer = world.wrap(sgd(model))
        run_steps(world, model, optimizer, range(2))
        model[2].weight.data *= 1 + 1e-15 * hvd.rank()
        return run_steps(world, model, optimizer, range(2))

    compare(
        train, lambda: pytest.warns(RuntimeWarning, match="after step 4.*all ranks take rank 0's")
    )

    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    optimizer.step()
    weight.data[0] += hvd.rank() / 128
    with raises("drifted apart"):
        optimizer.step()


@on(*JOBS)
def test_check_replicas_names_the_first_tensor_that_differs():
    model = make_model()
    model[0].bias.data[0] = float("nan")
    model.register_buffer("seen", torch.tensor(hvd.rank()))
    assert hvd.check_replicas(model) is None
    with raises(r"'seen' on rank 1 differs from rank 0's by up to 1\. To"):
        hvd.check_replicas(model, buffers=True)
    last = hvd.size() - 1
    model[4].weight.data += hvd.rank()
    model[2].bias.data[3] += 1e-9 * (hvd.rank() == last)
    before = copy.deepcopy(model.state_dict())
    with raises(f"'2.bias' on rank {last} differs from rank 0's by up to 1e-09"):
        hvd.check_replicas(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@on(*JOBS)
def test_a_wrapped_optimizer_and_its_model_can_be_saved_and_copied():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    run_steps(Distributed(), model, optimizer)
    file = io.BytesIO()
    torch.save((model, optimizer), file)
    assert b"roundel" not in file.getvalue()
    local, _ = copy.deepcopy((model, optimizer))
    if hvd.rank() == 0:
        loss_of(local, 0, 0).backward()
