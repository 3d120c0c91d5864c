"""What autograd learns of the collectives, with plain PyTorch in one process as the oracle."""

import pytest
import torch
from torch.testing import assert_close

import horovod.torch
import roundel.torch as hvd
from support.ranks import THREE, TWO, on

FACTORS = {"prescale_factor": 0.5, "postscale_factor": 3.0}


def rows_of(rank):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(5, 2, generator=generator, dtype=torch.float64, requires_grad=True)


def loss_of(rank, output):
    return (output.sin() * (rank + 1)).sum()


def gradient(call):
    """Of this rank's loss, through a call that takes this rank's rows."""
    own = rows_of(hvd.rank())
    return torch.autograd.grad(loss_of(hvd.rank(), call(own)), own)[0]


def true_gradient(outputs_of, ranks):
    """Of the sum of the losses. `outputs_of` maps all the ranks' rows to all their outputs."""
    inputs = [rows_of(rank) for rank in ranks]
    total = sum(map(loss_of, ranks, outputs_of(inputs)))
    own = inputs[ranks.index(hvd.rank())]
    (result,) = torch.autograd.grad(total, own, allow_unused=True)
    return torch.zeros_like(own) if result is None else result


def collectives(api, process_set):
    """Each call, the same in one process, and Horovod's gradient over the true one."""
    ranks, within = process_set.ranks, {"process_set": process_set}
    size, own = len(ranks), ranks.index(hvd.rank())
    return [
        (
            lambda x: api.allreduce(x, **within, **FACTORS),
            lambda xs: [1.5 * sum(xs) / size] * size,
            1,
        ),
        (
            lambda x: api.allgather(x[:own], **within),
            lambda xs: [torch.cat([x[:index] for index, x in enumerate(xs)])] * size,
            1 / size,
        ),
        (
            lambda x: torch.cat(api.grouped_allgather([x, x[:1] ** 2], **within)),
            lambda xs: [torch.cat([*xs, *(x[:1] ** 2 for x in xs)])] * size,
            1 / size,
        ),
        (lambda x: api.broadcast(x, ranks[-1], **within), lambda xs: [xs[-1]] * size, 1 / size),
        (
            lambda x: api.reducescatter(x, op=hvd.Sum, **within),
            lambda xs: sum(xs).tensor_split(size),
            size,
        ),
        (
            lambda x: api.grouped_reducescatter([x, x**2], **within, **FACTORS)[1],
            lambda xs: (1.5 * sum(x**2 for x in xs) / size).tensor_split(size),
            size,
        ),
    ]


@on(TWO, THREE)
def test_gradients_are_true_derivatives_and_those_of_horovod_torch_are_horovods():
    others = hvd.add_process_set(range(1, hvd.size()))
    for process_set in hvd.global_process_set, others:
        for api in (hvd, horovod.torch, horovod.torch.mpi_ops) * process_set.included():
            for call, outputs_of, ratio in collectives(api, process_set):
                expected = true_gradient(outputs_of, process_set.ranks)
                assert_close(gradient(call), expected * (1 if api is hvd else ratio))
    hvd.remove_process_set(others)


@on(TWO, THREE)
def test_a_reduction_that_is_not_linear_has_a_gradient_only_in_horovod_torch():
    for op in hvd.Min, hvd.Max, hvd.Product, hvd.Adasum:
        with pytest.raises(NotImplementedError, match=r"Average and Sum only.*detach\(\)"):
            gradient(lambda x, op=op: hvd.allreduce(x, op=op))
    weight = torch.ones(1, requires_grad=True)
    (horovod.torch.allreduce(weight, op=hvd.Max) * (hvd.rank() + 1)).backward()
    assert weight.grad == hvd.size()


def reductions_in_place(api):
    return [
        api.allreduce_,
        lambda x: api.synchronize(api.allreduce_async_(x)),
        lambda x: api.grouped_allreduce_([torch.ones(1), x]),
        lambda x: api.synchronize(api.grouped_allreduce_async_([x, torch.ones(1)])),
    ]


def broadcasts_in_place(api):
    return [lambda x: api.broadcast_(x, 1), lambda x: api.synchronize(api.broadcast_async_(x, 1))]


@on(TWO, THREE)
def test_backward_refuses_a_saved_tensor_that_a_collective_has_overwritten():
    for api in hvd, horovod.torch:
        for overwrite in (
            *reductions_in_place(api),
            *broadcasts_in_place(api),
            lambda x, api=api: api.allreduce_(x, op=hvd.Adasum),
            lambda x, api=api: api.broadcast_parameters({"saved": x}, 1),
        ):
            saved = rows_of(hvd.rank()).exp()
            overwrite(saved.detach())
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                saved.sum().backward()
            with torch.inference_mode():
                unversioned = torch.ones(1)
            overwrite(unversioned)

    saved = rows_of(hvd.rank()).exp()
    hvd.allreduce(saved.detach())
    hvd.broadcast(saved.detach(), 0)
    saved.sum().backward()


@on(TWO, THREE)
def test_a_collective_in_place_is_a_step_of_its_tensors_graph():
    def through(overwrite):
        def call(x):
            doubled = 2 * x
            overwrite(doubled[:3])
            return doubled

        return gradient(call)

    def expected(combine):
        def outputs_of(xs):
            return [2 * torch.cat([combine(xs)[:3], x[3:]]) for x in xs]

        return true_gradient(outputs_of, [*range(hvd.size())])

    for overwrite in reductions_in_place(hvd):
        assert_close(through(overwrite), expected(lambda xs: sum(xs) / len(xs)))
    for overwrite in broadcasts_in_place(hvd):
        assert_close(through(overwrite), expected(lambda xs: xs[1]))

    # Horovod's gradient passes through unchanged.
    for overwrite in *reductions_in_place(horovod.torch), *broadcasts_in_place(horovod.torch):
        weight = torch.ones(1, requires_grad=True)
        copy = weight.clone()
        overwrite(copy)
        (copy * (hvd.rank() + 1)).backward()
        assert weight.grad == hvd.rank() + 1

    weight = rows_of(hvd.rank())
    hvd.broadcast_(weight.view(-1), 0)
    assert weight.is_leaf
    assert_close(weight, rows_of(0))
