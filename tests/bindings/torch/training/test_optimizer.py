"""DistributedOptimizer gives the result of one process, with the same bits on every rank."""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from roundel import _session
from roundel.torch._training import naming
from support.ranks import ONE, THREE, TWO, Job, on
from support.training import (
    Alone,
    Distributed,
    assert_same_on_all_ranks,
    backward,
    batch,
    compare,
    loss_of,
    make_model,
    make_scaler,
    no_warnings,
    run_steps,
    sgd,
)

SEVERAL = TWO, THREE, Job((2, 2), "ROUNDEL_BUCKET_SIZE=64", is_full=True)
JOBS = ONE, *SEVERAL
OPS = hvd.Average, hvd.Sum


def gives_way(*ranks):
    if hvd.rank() not in ranks:
        return no_warnings()
    return pytest.warns(RuntimeWarning, match="reduction will end in step")


@on(*JOBS)
def test_the_stock_loop_with_a_scheduler_and_clipping():
    def train(world):
        model = make_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        assert world.wrap(optimizer, model.named_parameters()) is optimizer
        for step in range(6):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            backward(world, model, step)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return model

    compare(train)


@on(*JOBS)
def test_accumulation_counts_each_pass_once():
    def train(world, op, passes_per_step):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op, backward_passes_per_step=passes_per_step)
        for step, passes in enumerate([3, 3, 1, 4, 0, 3]):
            if step % 2 == 1:
                optimizer.zero_grad()
            for index in range(passes):
                backward(world, model, 10 * step + index)
            if passes == 3:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model

    for op in OPS:
        for passes_per_step in 1, 3:
            compare(functools.partial(train, op=op, passes_per_step=passes_per_step))


@on(*JOBS)
def test_gradients_assigned_by_hand():
    def train(world, op):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op)
        params = list(model.parameters())
        for step in range(3):
            loss = world.loss(functools.partial(loss_of, model, step=step))
            for param, gradient in zip(params, torch.autograd.grad(loss, params), strict=True):
                param.grad = gradient if param.grad is None else param.grad.copy_(gradient)
            optimizer.step()
        return model

    for op in OPS:
        compare(functools.partial(train, op=op))


@on(*JOBS)
def test_branches_that_only_some_ranks_or_none_take():
    def train(world):
        heads = nn.ModuleList(make_model(seed) for seed in range(3))
        optimizer = world.wrap(sgd(heads), heads.named_parameters())
        for step in range(4):
            optimizer.zero_grad()
            world.loss(lambda rank, s=step: loss_of(heads[rank == s % 2], rank, s)).backward()
            assert all(param.grad is None for param in heads[2].parameters())
            optimizer.step()
        return heads

    compare(train)


@on(*SEVERAL)
def test_a_rank_that_skips_backward_takes_the_clipped_gradients():
    def train(world, op):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op)
        for step in range(4):
            optimizer.zero_grad()
            loss = world.loss(lambda rank, s=step: None if rank == s else loss_of(model, rank, s))
            if loss is not None:
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                model[0].bias.grad = None
            optimizer.step()
        return model

    for op in OPS:
        compare(functools.partial(train, op=op))


@on(*SEVERAL)
def test_ranks_that_run_different_numbers_of_passes():
    def train(world, op):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op)
        for _ in range(2):
            optimizer.zero_grad()
            for index in range(hvd.size()):
                loss = world.loss(lambda r, i=index: loss_of(model, r, i) if i <= r else None)
                if loss is not None:
                    loss.backward()
            optimizer.step()
        return model

    for op in OPS:
        compare(functools.partial(train, op=op))


@on(*JOBS)
def test_layers_unfrozen_frozen_and_added_along_the_way():
    def train(world):
        model = make_model()
        model[0].requires_grad_(False)
        optimizer = world.wrap(sgd(model[:3]))
        for step in range(6):
            model[0].requires_grad_(step in (1, 2, 5))
            if step == 3:
                optimizer.add_param_group({"params": model[4].parameters(), "lr": 0.01})
            model.zero_grad()
            backward(world, model, step)
            nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], 0.1)
            optimizer.step()
        return model

    compare(train)


@on(*JOBS)
def test_two_optimizers_with_the_same_names_wrapped_in_any_order():
    def train(world):
        pair = nn.ModuleList([make_model(1), make_model(2)])
        optimizers = [sgd(model) for model in pair]
        if hvd.rank() == 0:
            spare = make_model()
            optimizers.append(world.wrap(sgd(spare), spare.named_parameters()))
        for index in (0, 1) if hvd.rank() % 2 else (1, 0):
            world.wrap(optimizers[index], pair[index].named_parameters())
        for step in range(4):
            optimizers[step % 2].zero_grad()
            joint = world.loss(lambda r, s=step: loss_of(pair[0], r, s) * loss_of(pair[1], r, s))
            (joint / 100).backward()
            optimizers[step % 2].step()
        return pair

    compare(train)


@on(*JOBS)
def test_optimizers_that_share_parameters_or_replace_one_another():
    def train(world, op):
        model = make_model()
        first, second = world.wrap(sgd(model[:3]), op=op), world.wrap(sgd(model[2:]), op=op)
        for step in range(3):
            model.zero_grad()
            backward(world, model, step)
            first.step()
            second.step()
        if hvd.rank() == 0:
            del first, second
            gc.collect()
        optimizer = world.wrap(sgd(model), op=op)
        unused = world.wrap(sgd(model), op=op) if hvd.rank() == 1 else None
        run_steps(world, model, optimizer)
        del unused
        return model

    for op in OPS:
        compare(functools.partial(train, op=op))


@on(*JOBS)
def test_reentrant_checkpoints_with_a_shared_layer():
    def train(world, op, passes):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op, backward_passes_per_step=passes)

        def forward(inputs):
            hidden = model[0](inputs)
            for _ in range(3):
                hidden = checkpoint(model[1:3], hidden, use_reentrant=True)
            return checkpoint(model[3:], hidden, use_reentrant=True)

        for step in range(3):
            optimizer.zero_grad()
            for index in range(passes):
                backward(world, forward, 10 * step + index)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    for op in OPS:
        for passes in 1, 2:
            compare(functools.partial(train, op=op, passes=passes))


@on(*JOBS)
def test_a_line_search_sees_one_loss():
    def train(world):
        model = make_model()
        lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = world.wrap(lbfgs)

        def closure():
            optimizer.zero_grad()
            loss = world.loss(lambda rank: loss_of(model, rank, 0))
            loss.backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure=closure)
        return model

    compare(train)


@on(*JOBS)
def test_channels_last_mixed_dtypes_and_complex():
    def train(world):
        torch.manual_seed(0)
        convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model = nn.ModuleList([convolution, make_model()])
        model.phase = nn.Parameter(torch.ones(5, dtype=torch.complex128))
        optimizer = world.wrap(sgd(model))

        def loss(rank):
            inputs = batch(rank, 0)
            image = inputs.float().view(1, 3, 2, 5)
            wave = (model.phase.conj() * (inputs[0] + 1j * inputs[1])).abs().sum()
            return convolution(image).square().mean() + loss_of(model[1], rank, 0) + wave

        for _ in range(3):
            optimizer.zero_grad()
            world.loss(loss).backward()
            optimizer.step()
        return model

    compare(train)


@on(*JOBS)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    def train(world):
        model = make_model().float()
        optimizer, scaler = world.wrap(sgd(model)), make_scaler()

        def loss(rank, step):
            blow_up = float("inf") if (rank, step) == (hvd.size() - 1, 1) else 1
            return model(batch(rank, step).float()).square().mean() * blow_up

        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(world.loss(functools.partial(loss, step=step))).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
        return model

    if make_scaler() is not None:
        compare(train)


def skip_backward_then_log(world, model, optimizer, step, between=lambda: None):
    """A loop that Horovod runs: rank 0 has no loss, and all ranks log before they step."""
    optimizer.zero_grad()
    loss = world.loss(lambda rank: loss_of(model, rank, step) if rank else None)
    if loss is not None:
        try:
            loss.backward()
        finally:
            hvd.allreduce(loss.detach(), name="log")
        between()
    else:
        hvd.allreduce(torch.tensor(0.0).double(), name="log")
    optimizer.step()


@on(*SEVERAL)
def test_backward_gives_way_and_warns_once():
    @contextlib.contextmanager
    def one_warning():
        with gives_way(*range(1, hvd.size())) as caught:
            yield
        assert caught is None or len(caught) == 1

    def train(world):
        model = make_model()
        optimizer = world.wrap(sgd(model))
        for step in range(3):
            skip_backward_then_log(world, model, optimizer, step)
        return run_steps(world, model, optimizer)

    gc.collect()  # no scaler of an earlier test may be alive
    compare(train, one_warning)


@on(*SEVERAL)
def test_giving_way_raises_where_it_would_be_wrong():
    def attempt(between=lambda model: None):
        model = make_model()
        optimizer = hvd.DistributedOptimizer(sgd(model))
        try:
            skip_backward_then_log(Distributed(), model, optimizer, 0, lambda: between(model))
        finally:
            hvd.shutdown()
            hvd.init()

    # The ranks that raise leave, and rank 0 hears of that.
    message = "changed .* still being reduced" if hvd.rank() else "shut down"
    with pytest.raises(hvd.HorovodInternalError, match=message), gives_way(*range(1, hvd.size())):
        attempt(lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1))

    scaler = make_scaler()
    if scaler is not None:
        scaler.scale(torch.ones(1))
        with pytest.raises(RuntimeError, match="GradScaler" if hvd.rank() else "shut down"):
            attempt()


@on(*SEVERAL)
def test_differing_weights_are_replaced_at_the_first_step_with_a_warning():
    model = make_model()
    with torch.no_grad():
        model[2].bias += hvd.rank()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    torch.testing.assert_close(model[2].bias, make_model()[2].bias + hvd.rank())
    with pytest.warns(RuntimeWarning, match="'2.bias' is the first that differs"):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), make_model().state_dict())


@on(*JOBS)
def test_root_rank_sends_weights_and_state_at_once():
    root = hvd.size() - 1

    def train(world):
        is_source = isinstance(world, Alone) or hvd.rank() == root
        model = make_model(seed=int(is_source))
        optimizer = sgd(model)
        if is_source:
            run_steps(Alone(), model, optimizer)
        return run_steps(world, model, world.wrap(optimizer, root_rank=root))

    compare(train)


@on(*SEVERAL[1:])
def test_a_process_set_trains_by_itself():
    pair = hvd.add_process_set([1, 2])
    model, expected = make_model(), make_model()
    optimizer = hvd.DistributedOptimizer(sgd(model), process_set=pair)
    loss_of(model, hvd.rank(), 0).backward()
    optimizer.step()
    partners = pair.ranks if pair.included() else [hvd.rank()]
    (sum(loss_of(expected, rank, 0) for rank in partners) / len(partners)).backward()
    sgd(expected).step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    hvd.remove_process_set(pair)


@on(*SEVERAL)
def test_a_model_is_local_again_once_its_optimizer_is_gone():
    model, expected = make_model(), make_model()
    hvd.DistributedOptimizer(sgd(model))
    gc.collect()
    for one in model, expected:
        loss_of(one, hvd.rank(), 0).backward()
    assert torch.equal(model[0].weight.grad, expected[0].weight.grad)


@on(*SEVERAL)
def test_reruns_give_the_same_bits():
    models = [make_model(), make_model()]
    for model in models:
        run_steps(Distributed(), model, hvd.DistributedOptimizer(sgd(model)))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert_same_on_all_ranks(models[0].parameters())


@on(*SEVERAL)
def test_models_that_differ_raise_on_every_rank():
    def train(model):
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    with pytest.raises(hvd.HorovodInternalError, match=r"rank 1 sent 'bias' float32\[4\]"):
        train(nn.Linear(2, 4 if hvd.rank() == 1 else 3))
    with (
        pytest.raises(hvd.HorovodInternalError, match="builds the same model"),
        gives_way(*range(hvd.size())),
    ):
        train(nn.Linear(2, 3, bias=hvd.rank() == 1))


@on(TWO)
def test_bad_arguments_say_what_is_wrong():
    model = make_model()
    named = list(model.named_parameters())
    for message, options in {
        r"\(name, parameter\) pairs": {"named_parameters": model.parameters()},
        r"repeats the names \['0.weight'\]": {"named_parameters": named + named[:1]},
        "lacks parameter 5": {"named_parameters": named[:-1]},
        "backward_passes_per_step is 0": {"backward_passes_per_step": 0},
        "op is 5, but must be": {"op": hvd.Product},
        "for op=Average only": {"op": hvd.Sum, "gradient_predivide_factor": 2},
        "must be above 0": {"gradient_predivide_factor": 0},
        "groups must be a number of 1 or more": {"groups": 0},
        "lists of parameters": {"groups": list(model.parameters())},
        "a parameter twice": {"groups": [[model[0].bias], [model[0].bias]]},
        "root_rank is 2": {"root_rank": 2},
    }.items():
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(sgd(model), **options)
    with pytest.raises(ValueError, match="Run one forward pass"):
        hvd.DistributedOptimizer(sgd(nn.LazyLinear(2)))
    with pytest.raises(TypeError, match="already"):
        hvd.DistributedOptimizer(hvd.DistributedOptimizer(sgd(model)))
    with pytest.raises(TypeError, match="compression must be"):
        hvd.DistributedOptimizer(sgd(model), compression="fp16")


@on(*JOBS)
def test_gradients_that_autograd_makes_views_of_others():
    def train(world):
        model = nn.ModuleList([make_model()])
        model.offsets = nn.ParameterList(torch.zeros(6, 8).double() for _ in range(2))
        layers = model[0]
        # Last in the optimizer, so that with several buckets the offsets leave first.
        groups = [*layers.parameters(), *model.offsets]
        optimizer = world.wrap(torch.optim.SGD(groups, lr=0.05))

        def forward(inputs):
            hidden = layers[:2](inputs)[None]
            branch = layers[2](hidden)
            branch.register_hook(lambda _: time.sleep(0.02))  # time for their reduction to land
            return layers[3:](hidden + branch + model.offsets[0][None] + model.offsets[1][None])[0]

        run_steps(world, forward, optimizer, range(2))
        return model

    compare(train)


def failing(model):
    """The model, with a backward pass that raises when only its first layer is left."""

    def fail(_gradient):
        raise MemoryError

    def forward(inputs):
        hidden = model[0](inputs)
        hidden.register_hook(fail)
        return model[1:](hidden)

    return forward


@on(*JOBS)
def test_a_backward_pass_that_raises_on_every_rank_can_be_skipped():
    def train(world):
        model = make_model()
        optimizer = world.wrap(sgd(model))
        for step in range(4):
            with pytest.raises(MemoryError):
                backward(world, failing(model), step)
            optimizer.zero_grad(set_to_none=False)
            if step % 2 == 0:
                backward(world, model, step)
            optimizer.step()
        return model

    compare(train)


@on(*SEVERAL[1:])
def test_a_backward_pass_that_raises_on_one_rank_after_sending_raises_on_all():
    def train(world):
        model = make_model()
        optimizer = world.wrap(sgd(model))
        if isinstance(world, Distributed):
            told = pytest.raises(hvd.HorovodInternalError, match="raised on some ranks")
            with pytest.raises(MemoryError) if hvd.rank() == 1 else told:
                backward(world, failing(model) if hvd.rank() == 1 else model, 0)
            hvd.barrier()
            if hvd.rank() == 1:
                with told:
                    optimizer.step()
        return run_steps(world, model, optimizer)

    compare(train)


@on(*SEVERAL)
def test_clipping_across_optimizers_when_only_one_rank_uses_one():
    def train(world):
        both = nn.ModuleList([make_model(1), make_model(2)])
        head, trunk = (world.wrap(sgd(model), root_rank=0) for model in both)

        def loss(rank):
            return loss_of(both[1], rank, 0) + (loss_of(both[0], rank, 0) if rank == 1 else 0)

        for _ in range(3):
            both.zero_grad()
            world.loss(loss).backward()
            nn.utils.clip_grad_norm_(both.parameters(), 0.1)
            head.step()
            trunk.step()
        return both

    compare(train)


@on(*SEVERAL)
def test_gradients_replaced_after_a_backward_pass():
    def train(world, op=hvd.Average):
        model = make_model()
        optimizer = world.wrap(sgd(model), op=op)
        backward(world, model, 0)
        loss = world.loss(lambda rank: loss_of(model, rank, 1))
        (model[2].weight.grad,) = torch.autograd.grad(loss, model[2].weight)
        optimizer.step()
        return model

    compare(train)
    with pytest.raises(hvd.HorovodInternalError, match="replaced between backward"):
        train(Distributed(), hvd.Sum)


@on(*SEVERAL)
def test_a_group_added_later_is_made_equal_too():
    model, head = make_model(), make_model(seed=hvd.rank())
    optimizer = hvd.DistributedOptimizer(sgd(model), root_rank=0)
    optimizer.step()
    optimizer.add_param_group({"params": head.parameters()})
    with pytest.warns(RuntimeWarning, match="different weights"):
        optimizer.step()
    torch.testing.assert_close(head.state_dict(), model.state_dict())


@on(*SEVERAL)
def test_twins_wrapped_with_root_rank_may_first_be_used_in_any_order():
    if hvd.rank() == 1:  # as if it had once used such an optimizer alone
        named = [(f"parameter {n}", one) for n, one in enumerate(make_model().parameters())]
        naming.name_for(_session.current.names, named, hvd.global_process_set)

    def train(world):
        pair = nn.ModuleList([make_model(1), make_model(2)])
        optimizers = [world.wrap(sgd(model), root_rank=0) for model in pair]
        world.loss(lambda r: sum(loss_of(pair[(r + i) % 2], r, 0) for i in range(2))).backward()
        for optimizer in optimizers:
            optimizer.step()
        return pair

    compare(train)


@on(TWO)
def test_a_scaler_that_skips_a_partial_accumulation_on_one_rank_raises():
    model, scaler = make_model().float(), make_scaler()
    if scaler is None:
        return
    optimizer = hvd.DistributedOptimizer(sgd(model), backward_passes_per_step=2)
    inputs = batch(0, 0).float()
    scaler.scale(model(inputs).sum() * (1 if hvd.rank() else float("inf"))).backward()
    if hvd.rank() == 1:
        with pytest.raises(hvd.HorovodInternalError, match="has probably skipped the step"):
            scaler.step(optimizer)
    else:
        scaler.step(optimizer)
        model(inputs).sum().backward()


@on(TWO)
def test_a_scaler_that_skips_an_adasum_step_on_one_rank_raises():
    model, scaler = make_model().float(), make_scaler()
    if scaler is None:
        return
    optimizer = hvd.DistributedOptimizer(sgd(model), op=hvd.Adasum, root_rank=0)
    loss = model(batch(0, 0).float()).sum()
    scaler.scale(loss * (1 if hvd.rank() else float("inf"))).backward()
    if hvd.rank() == 1:
        with pytest.raises(hvd.HorovodInternalError, match="op=Adasum does not reduce gradients"):
            scaler.step(optimizer)
    else:
        scaler.step(optimizer)
    hvd.allreduce(loss.detach())
    hvd.join()  # which ends the operation that rank 1 has left pending


@on(*SEVERAL)
def test_backward_gives_way_when_training_runs_on_another_thread():
    def train(world):
        model = make_model()
        skip_backward_then_log(world, model, world.wrap(sgd(model)), 0)
        return model

    gc.collect()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(compare, train, lambda: gives_way(*range(1, hvd.size()))).result()
