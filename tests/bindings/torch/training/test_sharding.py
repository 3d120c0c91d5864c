"""shard=True. The oracle is the same loop without it, which other tests hold to plain PyTorch."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import roundel.torch as hvd
from roundel._balance import assign
from support import launch
from support.ranks import ONE, THREE, TWO, TWO_HOSTS, on
from support.training import (
    Distributed,
    compare,
    loss_of,
    make_model,
    make_scaler,
    raises,
    run_steps,
    shared_folder,
)

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def adamw(params):
    return torch.optim.AdamW(params, 0.05)


def wrapped(make=adamw, shard=True, **options):
    model = make_model()
    optimizer = make(model.parameters())
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), shard=shard, **options)
    return model, optimizer


def train(model, optimizer, steps=range(4)):
    run_steps(Distributed(), model, optimizer, steps)


def assert_sharding_changes_nothing(loop, make=adamw, **options):
    results = []
    for shard in False, True:
        model, optimizer = wrapped(make, shard, **options)
        seen = loop(model, optimizer)
        if shard:
            for rank in range(hvd.size()):
                optimizer.consolidate_state_dict(rank)
        gradients = [param.grad for param in model.parameters()]
        results.append([seen, model.state_dict(), gradients, optimizer.state_dict()["state"]])
    assert_equal(*results)


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def scale(self):
        return 1.0

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        scale = self.scale()
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                average = self.state[param].setdefault("average", torch.zeros_like(param))
                param.sub_(average.lerp(param.grad * scale, 0.1).sign(), alpha=group["lr"])
                average.lerp_(param.grad * scale, 0.01)
        return loss


@on(ONE, TWO, THREE, TWO_HOSTS)
def test_the_result_is_that_of_one_process():
    def loop(world):
        model = make_model()
        return run_steps(world, model, world.wrap(adamw(model.parameters()), shard=True))

    compare(loop)


@on(THREE)
def test_every_optimizer_gives_its_unsharded_weights_and_state():
    names = [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "Adamax",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ]
    makers = [getattr(torch.optim, name) for name in names if hasattr(torch.optim, name)]
    makers.append(functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9, foreach=True))
    for make in *makers, Lion:
        assert_sharding_changes_nothing(train, make)
    assert_sharding_changes_nothing(train, lambda params: Lion([next(params)]))


@on(TWO, THREE)
def test_each_state_is_on_one_rank_and_the_ranks_are_balanced():
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(8))).double()
    model[:2].requires_grad_(False)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adagrad(model.parameters()), shard=True, root_rank=0
    )
    train(model, optimizer)
    held = torch.tensor([[param in optimizer.state for param in model[2:].parameters()]])
    assert (hvd.allgather(held).sum(0) == 1).all()
    sizes = torch.tensor([param.numel() for param in model[2:].parameters()])
    assert (sizes * held).sum() == 180 // hvd.size()


def test_no_rank_is_ahead_by_more_than_one_parameter():
    generator = torch.Generator().manual_seed(0)
    for ranks in range(1, 9):
        sizes = torch.randint(1000, [30], generator=generator).tolist()
        owners = assign(sizes, dict.fromkeys(range(ranks), 0))
        parts = [[s for s, o in zip(sizes, owners, strict=True) if o == r] for r in range(ranks)]
        heaviest = max(parts, key=sum)
        assert sum(heaviest) - min(heaviest) <= min(map(sum, parts))


@on(THREE)
def test_clipping_scaling_schedulers_and_accumulation_stay_right():
    def loop(model, optimizer):
        scaler, norms = make_scaler() or torch.cuda.amp.GradScaler(enabled=False), []
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for step in range(5):
            optimizer.zero_grad()
            for part in 0, 1:
                loss = loss_of(model, hvd.rank(), 2 * step + part)
                overflows = scaler.is_enabled() and (step, hvd.rank()) == (2, 1)
                scaler.scale(loss * (torch.inf if overflows else 1)).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).nan_to_num())
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return norms

    assert_sharding_changes_nothing(loop, backward_passes_per_step=2)


@on(THREE)
def test_hooks_and_closures_see_every_gradient_and_weight():
    def loop(model, optimizer):
        seen = []

        def clip(*_):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, hvd.rank(), len(seen))).backward()
            return loss

        optimizer.register_step_post_hook(lambda *_: seen.append(copy.deepcopy(model.state_dict())))
        with optimizer.register_step_pre_hook(clip):
            train(model, optimizer)
        return seen, optimizer.step(closure), optimizer.step(closure=closure)

    # Before PyTorch 2.4, an earlier test's torch.compile has stripped its own optimizers of hooks.
    assert_sharding_changes_nothing(loop, Lion)


@on(THREE)
def test_parameters_may_be_unfrozen_added_and_unused():
    def loop(model, optimizer):
        model[0].requires_grad_(False)
        train(model, optimizer)
        model[0].requires_grad_(True)
        model[2].requires_grad_(False)
        model.append(nn.Linear(1, 1).double())
        unused = nn.Parameter(torch.ones(3))
        optimizer.add_param_group({"params": [*model[-1].parameters(), unused], "lr": 0.1})
        train(model, optimizer)

    assert_sharding_changes_nothing(loop)


@on(TWO)
def test_a_fragment_is_never_given_out():
    model, optimizer = wrapped()
    assert optimizer.state_dict()["state"] == {}
    for _ in range(2):
        train(model, optimizer)
        for save in type(optimizer).state_dict, pickle.dumps, copy.deepcopy:
            with pytest.raises(RuntimeError, match=r"consolidate_state_dict\(\) on every rank"):
                save(optimizer)
        optimizer.consolidate_state_dict()
        if hvd.rank() == 0:
            assert len(optimizer.state_dict()["state"]) == len(copy.deepcopy(optimizer).state) == 6
        else:
            with pytest.raises(RuntimeError, match="only its part"):
                optimizer.state_dict()
    with pytest.raises(ValueError, match="got to=2, which is not in"):
        optimizer.consolidate_state_dict(2)


@on(THREE)
def test_state_that_one_rank_loads_must_be_broadcast():
    model, plain = wrapped(shard=False)
    train(model, plain, range(10, 13))

    def loop(model, optimizer, broadcasts=True):
        train(model, optimizer)
        hvd.broadcast_optimizer_state(optimizer, 2)
        train(model, optimizer)
        if hvd.rank() == 1:
            optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
        if broadcasts:
            hvd.broadcast_optimizer_state(optimizer, 1)
        train(model, optimizer)

    assert_sharding_changes_nothing(loop)
    with raises("Load it on every rank"):
        loop(*wrapped(), broadcasts=False)


@on(TWO, THREE)
def test_weights_that_one_rank_changes_are_not_mixed_in():
    for steps in 0, 2, 5:  # the last two are not followed by a step with a regular check
        model, optimizer = wrapped(root_rank=0)
        train(model, optimizer, range(steps))
        if hvd.rank() == 1:
            model.load_state_dict({key: value + 1 for key, value in model.state_dict().items()})
        with raises(f"drifted apart: before step {steps + 1}, '0.weight' on rank 1"):
            train(model, optimizer)

    model, optimizer = wrapped()
    train(model, optimizer, range(2))
    with raises("drifted apart: before step 4"):
        for step in range(2, 4):
            model[0].bias.data += hvd.rank()  # which autograd does not count as a write
            train(model, optimizer, [step])


@on(TWO)
def test_weights_may_be_changed_alike_on_every_rank():
    def loop(model, optimizer):
        for step in range(6):
            train(model, optimizer, [step])
            with torch.no_grad():
                model[0].weight.clamp_(-0.2, 0.2)

    assert_sharding_changes_nothing(loop)


@on(TWO)
def test_options_and_initial_state_must_be_the_same():
    for options, words in (
        ({"weight_decay": hvd.rank() / 2}, "'weight_decay' of group 0 is 0.0 on rank 0 and 0.5 on"),
        ({"betas": (0.9, 0.5 + hvd.rank() / 4)}, "item 1 of 'betas' of group 0 is 0.5 on rank 0"),
    ):
        with raises(words):
            train(*wrapped(functools.partial(torch.optim.AdamW, **options)))

    model, plain = wrapped(torch.optim.Adagrad, shard=False)  # which has state from the start
    train(model, plain)
    model, optimizer = wrapped(torch.optim.Adagrad)
    if hvd.rank() == 0:
        optimizer.load_state_dict(plain.state_dict())
    with raises("'step' of '0.weight' is 4.0 on rank 0 and 0.0 on rank 1"):
        train(model, optimizer)


@on(TWO)
def test_a_broadcast_through_a_wrapper_leaves_the_shards():
    class Wrapper(torch.optim.Optimizer):  # as Lightning hands out
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    def loop(model, optimizer):
        train(model, optimizer)
        hvd.broadcast_optimizer_state(Wrapper(optimizer), 0)
        train(model, optimizer)

    assert_sharding_changes_nothing(loop)


@on(THREE, TWO_HOSTS)
def test_weights_of_any_dtype_and_layout_are_shared_in_place():
    def weights(shard):
        torch.manual_seed(0)
        images = [torch.randn(2, 3, 4, 5) for _ in range(3)]
        images[0] = images[0].to(memory_format=torch.channels_last)
        if hvd.rank() == 1:
            images[1] = images[1].to(memory_format=torch.channels_last)
        others = torch.randn(7).bfloat16(), torch.randn(3, 9).double().t(), torch.randn(())
        params = [nn.Parameter(one) for one in (*images, *others)]
        addresses = [param.data_ptr() for param in params]
        optimizer = hvd.DistributedOptimizer(adamw(params), shard=shard)
        for step in range(4):
            optimizer.zero_grad()
            sum(param.square().sum() for param in params[step // 2 :]).backward()
            optimizer.step()
        assert addresses == [param.data_ptr() for param in params]
        return params

    assert_equal(weights(True), weights(False))


@on(ONE)
def test_trying_an_optimizer_out_calls_no_hooks():
    calls = []
    with register_optimizer_step_pre_hook(lambda *_: calls.append(1)):
        model, optimizer = wrapped(Lion)
        assert not calls
        train(model, optimizer, range(1))
    assert calls == [1]


@on(THREE)
def test_a_checkpoint_resumes_with_and_without_shards():
    expected, plain = wrapped(shard=False)
    train(expected, plain, range(6))
    for saves_shards, resumes_shards in (True, True), (True, False), (False, True):
        with shared_folder() as folder:
            model, optimizer = wrapped(shard=saves_shards)
            train(model, optimizer, range(3))
            hvd.Checkpoint(folder, model=model, optimizer=optimizer).save()
            model, optimizer = wrapped(shard=resumes_shards)
            train(model, optimizer, range(20, 22))
            hvd.Checkpoint(folder, model=model, optimizer=optimizer).restore()
        states = hvd.allreduce(torch.tensor(len(optimizer.state)), op=hvd.Sum)
        assert states == (6 if resumes_shards else 18)
        train(model, optimizer, range(3, 6))
        assert_equal(model.state_dict(), expected.state_dict())


def _train_alike_and_save(folder, steps):
    """Every rank has the same batches, so the result does not depend on how many there are."""
    hvd.init()
    model, optimizer = wrapped()
    checkpoint = hvd.Checkpoint(folder, model=model, optimizer=optimizer)
    checkpoint.restore()
    _train_alike(model, optimizer, steps)
    checkpoint.save()


def _train_alike(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, 0, step).backward()
        optimizer.step()


@pytest.mark.full
def test_a_checkpoint_of_three_shards_goes_on_as_two(tmp_path):
    for ranks, steps in (3, range(3)), (2, range(3, 6)):
        call = "import bindings.torch.training.test_sharding as t\n"
        call += f"t._train_alike_and_save('{tmp_path}', {steps})"
        launch.succeed(launch.python_on(ranks, "-c", call))
    model = make_model()
    optimizer = adamw(model.parameters())
    _train_alike(model, optimizer, range(6))
    saved = torch.load(tmp_path / "checkpoint-000002.pt", weights_only=True)
    torch.testing.assert_close(saved["model"], model.state_dict())
    torch.testing.assert_close(saved["optimizer"]["state"], optimizer.state_dict()["state"])


@on(TWO)
def test_elastic_state_goes_back_to_its_commit():
    def loop(model, optimizer):
        state = hvd.elastic.TorchState(model, optimizer)
        train(model, optimizer)
        state.commit()
        train(model, optimizer, range(20, 22))
        state.restore()
        state.sync()
        train(model, optimizer)

    assert_sharding_changes_nothing(loop)


@on(TWO)
def test_a_step_that_raises_leaves_the_gradients():
    model, optimizer = wrapped(torch.optim.SparseAdam)
    with pytest.raises(RuntimeError, match="dense gradients"):
        train(model, optimizer)
    assert all(param.grad is not None for param in model.parameters())


@on(TWO)
def test_join_works_only_after_equal_numbers_of_steps():
    def loop(model, optimizer):
        for _ in range(2):
            train(model, optimizer)
            hvd.join()

    assert_sharding_changes_nothing(loop)
    model, optimizer = wrapped()
    train(model, optimizer)
    if hvd.rank() == 0:
        with raises(r"rank 1 has called join\(\), but with shard=True"):
            train(model, optimizer)
    hvd.join()


class ClippingLion(Lion):
    def scale(self):
        gradients = [p.grad for g in self.param_groups for p in g["params"] if p.grad is not None]
        return 1 / max(1.0, float(sum(gradient.square().sum() for gradient in gradients)) ** 0.5)


class CountingLion(Lion):
    def scale(self):
        group = self.param_groups[0]
        group["seen"] = group.get("seen", 0) + sum(p.grad is not None for p in group["params"])
        return 1.0


class SkippingLion(Lion):
    def scale(self):
        group = self.param_groups[0]
        group["steps"] = group.get("steps", 0) + any(p.grad is not None for p in group["params"])
        return 1.0


class SwappingLion(Lion):
    def eval(self):
        pass


class DecayingLion(Lion):
    def scale(self):
        for param in self.param_groups[0]["params"]:
            param.mul_(0.99)
        return 1.0


class SearchingLion(Lion):
    def step(self, closure):
        closure()


class WrappingLion(Lion):
    def __init__(self, params):
        super().__init__(params)
        self.inner = Lion(self.param_groups)


@on(ONE, TWO)
def test_an_optimizer_that_couples_parameters_is_refused():
    for make, reason in {
        torch.optim.LBFGS: "LBFGS searches along one direction",
        ClippingLion: "gives a different result",
        functools.partial(ClippingLion, lr=0): "gives a different result",
        CountingLion: "gives a different result",
        lambda params: ClippingLion([next(params)]): "gives a different result",
        SkippingLion: "gives a different result",
        SwappingLion: r"has an eval\(\)",
        DecayingLion: "gives a different result",
        SearchingLion: "trial step on small tensors failed .*closure",
        WrappingLion: "wraps another optimizer",
    }.items():
        model = make_model()
        optimizer = make(model.parameters())
        with pytest.raises(ValueError, match=reason):
            hvd.DistributedOptimizer(optimizer, shard=True)
        assert_equal(model.state_dict(), make_model().state_dict())
        assert not optimizer.state
        hvd.DistributedOptimizer(optimizer)
    with pytest.raises(ValueError, match="Adasum"):
        wrapped(op=hvd.Adasum)
