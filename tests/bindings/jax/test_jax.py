"""roundel.jax, with NumPy or one process as the oracle."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel.jax as hvd
from support.frameworks import (
    DTYPES,
    all_but_the_first,
    assert_close,
    assert_equal,
    assert_same_everywhere,
    assert_trained_as,
    batch,
    combined,
    everyones,
    example,
    values,
)

MODES = (lambda function: function), jax.jit


def test_a_tree_of_every_dtype_is_one_operation():
    def exchange(tree, flags):
        both = {**tree, "bool": flags}
        return hvd.allreduce(tree, op=hvd.Sum), hvd.broadcast(both, 1), hvd.allgather(both), tree

    rank = hvd.rank()
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
        tree = {dtype: jnp.asarray(values(rank, 2, 3), dtype) for dtype in DTYPES}
        flags = jnp.array([rank == 1, True])
        assert jax.jit(exchange).lower(tree, flags).as_text().count("@roundel_collective") == 3
        for mode in MODES:
            sums, roots, gathered, same = mode(exchange)(tree, flags)
            for dtype in DTYPES:
                everyone = everyones(2, 3).astype(jnp.dtype(dtype))
                assert_equal(sums[dtype], everyones(2, 3).sum(0).astype(everyone.dtype))
                assert_equal(roots[dtype], everyone[1])
                assert_equal(gathered[dtype], everyone.reshape(-1, 3))
                assert_equal(same[dtype], everyone[rank])
            assert roots["bool"].all()
            assert gathered["bool"].tolist() == [
                flag for r in range(hvd.size()) for flag in (r == 1, True)
            ]


def test_ops_scales_compression_and_odd_leaves():
    def reduce(x):
        return (
            [hvd.allreduce(x, op=op) for op in (hvd.Average, hvd.Min, hvd.Max, hvd.Product)],
            hvd.allreduce([x.T, x.T, x[:0], 2.0, None], prescale_factor=2, postscale_factor=5),
            hvd.allreduce(x / 3, op=hvd.Max, compression=hvd.Compression.fp16),
            hvd.broadcast(jax.random.key(hvd.rank()), 1),
            hvd.allgather((x[:0], x[:, :0])),
        )

    everyone = everyones(2, 3)
    for mode in MODES:
        by_op, (*scaled, nothing), narrowed, key, empty = mode(reduce)(everyone[hvd.rank()])
        assert_close(by_op, [everyone.mean(0), everyone.min(0), everyone.max(0), everyone.prod(0)])
        assert_close(scaled, [10 * everyone.mean(0).T] * 2 + [np.zeros((0, 3)), 20])
        assert_equal(narrowed, (everyone[-1] / 3).astype("float16").astype("float32"))
        assert (nothing, key, [one.shape for one in empty]) == (
            None,
            jax.random.key(1),
            [(0, 3), (2 * hvd.size(), 0)],
        )
    with jax.disable_jit():
        assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()
    assert hvd.allreduce({}) == hvd.allgather({}) == {}


def test_rows_may_differ_outside_jit():
    rank = hvd.rank()
    rows, ids = hvd.allgather((values(rank, rank, 2), np.full(1, rank)))
    assert_equal(rows, np.concatenate([values(r, r, 2) for r in range(hvd.size())]))
    assert ids.tolist() == [*range(hvd.size())]
    if rank == 1:
        assert hvd.allgather(np.ones((2, 0), bool)).shape == (2, 0)
    hvd.join()


def test_a_function_compiled_ahead_of_time_runs_again():
    compiled = jax.jit(hvd.allreduce).lower(0.0).compile()
    assert [compiled(2.0 * hvd.rank()) for _ in range(3)] == [hvd.size() - 1] * 3


def test_derivatives_are_those_of_the_sum_of_all_ranks_losses():
    def loss(rank, x, total, roots, gathered):
        return (
            jnp.sum(jnp.sin(total * x * (rank + 1)) + roots**2 * x) + jnp.cos(gathered * rank).sum()
        )

    def own(x):
        total, count = hvd.allreduce((x**2, 1), op=hvd.Sum, postscale_factor=2)
        gathered, _ = hvd.allgather((x, jnp.arange(2)))
        return loss(hvd.rank(), x, total / count, hvd.broadcast(x, 1), gathered)

    def of_all(xs):
        return sum(loss(rank, x, (xs**2).mean(0), xs[1], xs.ravel()) for rank, x in enumerate(xs))

    rank, xs = hvd.rank(), everyones(2) / 7
    slopes = jax.jit(jax.grad(of_all))(xs)
    for gradient in jax.grad(own), jax.jit(jax.grad(own)), jax.grad(jax.checkpoint(jax.jit(own))):
        assert_close([gradient(xs[rank])], [slopes[rank]])
    curvature = jax.jit(lambda xs: jax.jvp(jax.grad(of_all), [xs], [xs])[1])(xs)
    found = jax.jit(lambda x: jax.jvp(jax.grad(own), [x], [x])[1])(xs[rank])
    assert_close([found], [curvature[rank]])
    with pytest.raises(NotImplementedError, match="stop_gradient"):
        jax.grad(functools.partial(hvd.allreduce, op=hvd.Max))(1.0)


def test_vmap_scan_and_cond():
    @jax.jit
    def program(x):
        def body(carry, row):
            return carry + hvd.allreduce(row**2).sum(), None

        slope = jax.grad(lambda x: jax.lax.scan(body, 0.0, x)[0])(x)
        branch = jax.lax.cond(x.sum() > 0, hvd.allreduce, jnp.zeros_like, x)
        return slope, branch, jax.vmap(hvd.allreduce, 1)(x), jax.vmap(hvd.allgather)(x)

    everyone = everyones(2, 3)
    x, mean = everyone[hvd.rank()], everyone.mean(0)
    assert_close(program(x), [2 * x, mean, mean.T, np.concatenate(everyone, 1)])


def test_collectives_run_in_the_order_of_the_program_and_none_is_dropped():
    @jax.jit
    def program(inputs, large):
        # Left to itself, XLA would start with whichever input is ready first on this rank.
        delay = 0 * jnp.tanh(large @ large @ large).sum()
        inputs = [x + delay if index % size == rank else x for index, x in enumerate(inputs)]
        means = [hvd.allreduce(x) for x in inputs]
        return means[rank::size]

    rank, size = hvd.rank(), hvd.size()
    inputs = [values(rank, 5000) * index for index in range(12)]
    expected = [everyones(5000).mean(0) * index for index in range(12)]
    for _ in range(5):
        assert_close(program(inputs, np.eye(200)), expected[rank::size])


def run_unread(function, *arguments):
    """Its error must come out although nobody looks at its results."""
    function(*arguments)
    hvd.barrier()


def test_mistakes_are_named():
    rank, error = hvd.rank(), jax.errors.JaxRuntimeError
    tree = {"bias": jnp.ones(1), "layer": {"kernel": jnp.ones((1 + rank, 300))}}
    for call in hvd.allreduce, jax.jit(hvd.allreduce), jax.jit(hvd.allgather):
        with pytest.raises(
            error, match=r"(?s)FAILED_PRECONDITION.*\['layer'\]\['kernel'\].*\[2, 300\]"
        ):
            run_unread(call, tree)
        assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()
    with pytest.raises(error, match=r"with 2 row"):
        run_unread(jax.jit(hvd.allgather), jnp.ones(1 + rank))
    slow = jax.jit(lambda x: hvd.allreduce((x @ x)[0]))
    failed = slow(jnp.ones((400, 400)) if rank else jnp.ones((401, 401)))
    for use in failed.block_until_ready, hvd.barrier:
        with pytest.raises(error, match=r"float32\[401\]"):
            use()
    assert slow(jnp.ones((400, 400)))[0] == 400
    with pytest.raises(error, match=r"float32\[\*, 2\]"):
        hvd.allgather(np.ones((1, 1 + rank)))
    with pytest.raises(ValueError, match=r"\['seed'\] does not fit"):
        hvd.broadcast({"seed": np.int64(2**40)}, 0)
    with pytest.raises(TypeError, match=r"\['name'\] is a str"):
        hvd.broadcast({"name": "text"}, 0)
    with pytest.raises(ValueError, match="root_rank is 7"):
        hvd.broadcast(tree, 7)
    with pytest.raises(ValueError, match=r"\[0\] is 0-d"):
        hvd.allgather([1.0])


def test_process_sets_and_join():
    rank, size = hvd.rank(), hvd.size()
    with all_but_the_first() as others:
        count = jax.jit(lambda: hvd.allreduce(1, op=hvd.Sum, process_set=others))
        assert not rank or count() == size - 1
        taken = others.process_set_id
    successor = hvd.add_process_set([0])
    assert successor.process_set_id == taken
    if rank:
        with pytest.raises(jax.errors.JaxRuntimeError, match="compile it again"):
            run_unread(count)
    hvd.remove_process_set(successor)
    slow = jax.jit(lambda x: hvd.allreduce((x @ x @ x)[0, 0], op=hvd.Sum))
    time.sleep(0.1 * (rank == 1))
    counts = [slow(np.eye(300)) for _ in range(1 + 2 * (rank == 1))]  # not waited for
    assert hvd.join() == 1
    assert counts == [size, 1, 1][: len(counts)]


def test_optax_trains_as_one_process():
    def train(optimizer, data, seed, searches=False):
        def loss(params, x, y):
            return jnp.mean((jnp.tanh(x @ params["kernel"] + params["bias"]) - y) ** 2)

        @jax.jit
        def step(params, state, x, y):
            value, grad = jax.value_and_grad(loss)(params, x, y)
            extra = (
                {"value": value, "grad": grad, "value_fn": loss, "x": x, "y": y} if searches else {}
            )
            updates, state = optimizer.update(grad, state, params, **extra)
            return optax.apply_updates(params, updates), state

        params = {"kernel": jax.random.normal(jax.random.key(seed), (3, 2)), "bias": jnp.zeros(2)}
        params = hvd.broadcast(params, 0)
        state = optimizer.init(params)
        for number in range(4):
            params, state = step(params, state, *data(number))
        return jax.tree.leaves(params)

    plain = optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.1, 0.9))
    own, chained = functools.partial(batch, hvd.rank()), optax.chain(hvd.average_gradients(), plain)
    assert_trained_as(train(chained, own, hvd.rank()), train(plain, combined, 0))
    with pytest.raises(ValueError, match=r"average value=.*average_gradients\(optimizer\)"):
        train(chained, own, 0, searches=True)
    for stock, searches in (optax.MultiSteps(plain, 2), False), (optax.lbfgs(memory_size=2), True):
        found = train(hvd.average_gradients(stock), own, hvd.rank(), searches)
        assert_trained_as(found, train(stock, combined, 0, searches), 1e-4)
    mixed = jax.grad(lambda tree: tree[0] * hvd.rank(), allow_int=True)([1.0, 1])
    (mean, empty), _ = hvd.average_gradients().update(mixed, ())
    assert (mean, empty.dtype) == ((hvd.size() - 1) / 2, jax.dtypes.float0)


def test_the_example_learns():
    digits = example("jax")
    layers = digits["train"](epochs=3)
    assert digits["accuracy"](layers) > 0.8
    assert_same_everywhere(jax.tree.leaves(layers))
