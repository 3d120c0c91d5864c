import numpy as np
import pytest
import torch

import roundel
import roundel.torch as hvd
from support.ranks import ONE, THREE, TWO_HOSTS, on
from support.training import raises


def load(number):
    generator = np.random.default_rng(number)
    return generator.normal(size=(9, 4)), generator.normal(size=9)


def misfit(x, data, weight=1.0):
    errors = data[0] @ x - data[1]
    return weight * errors @ errors / 2, weight * data[0].T @ errors


@on(ONE, THREE, TWO_HOSTS)
def test_it_sums_any_number_of_data_sets_and_loads_each_once():
    x = np.linspace(0, 1, 4)
    for count in 1, 2, 4, 11:
        loaded = []
        objective = roundel.Objective(
            misfit, range(count), load=lambda number, log=loaded: log.append(number) or load(number)
        )
        value, gradient = objective(x, 2.0)
        whole = [np.concatenate(part) for part in zip(*map(load, range(count)), strict=True)]
        np.testing.assert_allclose([value, *gradient], np.hstack(misfit(x, whole, 2.0)), 1e-13)
        assert len(set(hvd.allgather_object((value, gradient.tobytes())))) == 1
        assert loaded == objective.owned
        assert sorted(hvd.allgather(torch.tensor(loaded, dtype=torch.long))) == list(range(count))


@on(THREE)
def test_costs_balance_the_ranks():
    costs = [1, 9, 1, 4, 5, 3, 4]
    for cost in costs, np.array(costs), torch.tensor(costs), float, {one: one for one in costs}:
        owned = roundel.Objective(misfit, costs, cost=cost).owned
        assert sum(costs[index] for index in owned) == 9
    assert len(roundel.Objective(misfit, range(6), cost=[0] * 6).owned) == 2


@on(THREE)
def test_the_gradient_is_of_the_kind_of_x_whatever_fn_returns():
    def by_autograd(x, data):
        x = torch.as_tensor(x).detach().double().requires_grad_()
        value = (x * data).square().sum()
        return value, *torch.autograd.grad(value, x)

    for fn in (
        by_autograd,
        lambda x, data: (np.sum(np.square(x)) * data**2, np.multiply(x, 2 * data**2)),
    ):
        objective = roundel.Objective(fn, [1, 2])  # so that one rank has none
        value, gradient = objective([[1, 2]])
        assert (value, gradient.tolist(), gradient.dtype) == (25, [[10, 20]], np.float64)
    value, gradient = roundel.Objective(by_autograd, [1, 2])(torch.ones(2, requires_grad=True))
    assert value == 10
    torch.testing.assert_close(gradient, torch.full([2], 10.0))

    def by_backward(x, data):
        (data * x).sum().backward()
        return 0, x.grad.item()

    column = torch.ones(3, 2, dtype=torch.bfloat16, requires_grad=True)[:1, 0]
    assert roundel.Objective(by_backward, range(7))(column)[1].tolist() == [21]


@on(THREE)
def test_a_failure_on_one_rank_raises_on_all_and_is_survived():
    def fragile(x, data):
        return 1 / float(x[0] - data), x[: 1 if x[0] == 9 and data == 2 else None]

    def fails(error, message, on_rank):
        return (
            pytest.raises(error) if hvd.rank() == on_rank else raises(f"rank {on_rank}, {message}")
        )

    objective = roundel.Objective(fragile, range(3))
    with fails(ZeroDivisionError, "fn failed for data set 1: ZeroDivisionError", 1):
        objective(np.ones(2))
    with fails(ValueError, r"fn .* gradient of shape \[1\], but x has shape \[2\]", 2):
        objective(np.full(2, 9.0))
    with raises("different values of x"):
        objective(np.full(2, 5.0 + (hvd.rank() == 2)))
    with raises("different values of x"):
        objective(np.where(np.arange(10**5) == 12345, hvd.rank(), 5.0))
    assert objective(np.full(2, 4.0))[1].tolist() == [12, 12]
    with fails(OSError, "load failed for data set 0: FileNotFoundError", 0):
        roundel.Objective(fragile, ["/no/such/file"], load=open)


@on(THREE)
def test_bad_arguments_are_named():
    for message, datasets, cost in (
        ("datasets is empty", [], None),
        ("cost has 1 numbers, for 2", [1, 2], [1]),
        ("data set 1 costs nan", [1, 2], [1, np.nan]),
        (r"all of the data sets, .* lists are \[1, 2, 3\]", range(1 + hvd.rank()), None),
        ("number 0 has 'b' on rank 0 and 'a'", ["x/a", "x/b"][:: 1 if hvd.rank() else -1], None),
        ("number 1 has '0' on rank 0 and '1'", [("a", 1), (str(hvd.rank()), 1)], None),
        ("number 0 has 0 on rank 0 and 1", [hvd.rank()], None),
        ("same seed for random data", [load(hvd.rank())], None),
        ("same seed for random data", [{"x": torch.full([2, 3], hvd.rank() / 2)}], None),
    ):
        with pytest.raises(ValueError, match=message):
            roundel.Objective(misfit, datasets, cost=cost)
    roundel.Objective(misfit, [f"/scratch{hvd.rank()}/a"])
    rounded = np.array([[np.nan, 1 + 1e-7 * hvd.rank()]], np.float32)
    roundel.Objective(
        misfit, [rounded, np.empty(0), np.array(2), torch.eye(2).to_sparse(), object()]
    )
    with pytest.raises(TypeError, match="datasets is a set"):
        roundel.Objective(misfit, {"a", "b"})
    with pytest.raises(TypeError, match=r"must return \(value, gradient\)"):
        roundel.Objective(lambda x, data: 1.0, range(3))(np.ones(2))
