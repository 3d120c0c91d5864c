"""roundel.tensorflow, with NumPy or one process as the oracle."""

import functools
import pickle
import time
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import horovod.keras
import horovod.tensorflow.keras
import roundel.keras
import roundel.tensorflow as hvd
from roundel._horovod import tensorflow as with_horovods_gradients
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
    no_warnings,
    values,
)

MODES = (lambda function: function), tf.function


def test_every_dtype_and_op():
    def reduce(group, flags, x):
        return (
            hvd.grouped_allreduce(group, op=hvd.Sum),
            [hvd.allreduce(x, op=op) for op in (hvd.Average, hvd.Min, hvd.Max, hvd.Product)],
            hvd.allreduce(group[-3], op=hvd.Sum, prescale_factor=0.1, postscale_factor=3),
            hvd.allreduce(x / 3, op=hvd.Max, compression=hvd.Compression.fp16),
            hvd.broadcast(flags, hvd.size() - 1),
            hvd.allreduce(x[:0]),
            hvd.allreduce(x[0, 0]),
            x,
        )

    rank, all_x = hvd.rank(), everyones(2, 3)
    group = [tf.constant(values(rank, 7, dtype=dtype)) for dtype in DTYPES]
    for mode in MODES:
        results = mode(reduce)(group, tf.constant([rank == 0, True]), tf.constant(all_x[rank]))
        sums, by_op, scaled, narrowed, flags, empty, scalar, x = results
        for total, dtype in zip(sums, DTYPES, strict=True):
            assert_equal(total, everyones(7).sum(0).astype(dtype))
        assert_close(by_op, [all_x.mean(0), all_x.min(0), all_x.max(0), all_x.prod(0)])
        assert_close([scaled], [everyones(7, dtype="float64").sum(0) * 0.3], 1e-14)
        assert_equal(narrowed, (all_x[-1] / 3).astype("float16").astype("float32"))
        assert (flags.numpy().tolist(), empty.shape, scalar.shape) == ([False, True], [0, 3], [])
        assert_equal(x, all_x[rank])


def test_collectives_whose_rows_differ():
    def exchange(rows, square):
        gathered = hvd.grouped_allgather([rows, tf.cast(rows, tf.int64)])
        share = hvd.reducescatter(square, op=hvd.Sum)
        assert (gathered[0].shape[1], share.shape) == (2, shares[rank].shape)
        halves = hvd.grouped_reducescatter([square], compression=hvd.Compression.bf16, op=hvd.Sum)
        evenly = hvd.alltoall(tf.range(size) + 10 * rank)
        return gathered, share, halves, evenly, hvd.alltoall(square[:, 0], splits=splits)

    rank, size = hvd.rank(), hvd.size()
    shares, splits = np.array_split(everyones(5, 4).sum(0), size), [*range(size)]
    for mode in MODES:
        results = mode(exchange)(
            tf.constant(values(rank, rank, 2)), tf.constant(values(rank, 5, 4))
        )
        gathered, share, halves, evenly, (received, counts) = results
        stacked = np.concatenate([values(other, other, 2) for other in range(size)])
        assert_equal(gathered[0], stacked)
        assert_equal(gathered[1], stacked.astype("int64"))
        assert_equal(share, shares[rank])
        assert_equal(halves[0], shares[rank])
        assert_equal(evenly, np.arange(size, dtype="int32") * 10 + rank)
        assert_equal(received, everyones(5, 4)[:, sum(splits[:rank]) :, 0][:, :rank].ravel())
        assert_equal(counts, np.full(size, rank, "int32"))


def test_gradients_are_those_of_the_sum_of_the_ranks_losses():
    def loss_of(rank, outputs):
        return tf.reduce_sum(tf.sin(outputs)) * (rank + 1)

    def gradients(x, process_set):
        within, factors = (
            {"process_set": process_set},
            {"prescale_factor": 2, "postscale_factor": 3},
        )
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            outputs = [
                hvd.allgather(x[: rank + 1], **within),
                hvd.grouped_allgather([x, x**2], **within)[1],
                hvd.broadcast(x, 1, **within),
                tf.gather(hvd.reducescatter(x, op=hvd.Sum, **within), [0]),
                hvd.grouped_reducescatter([x], **within, **factors)[0],
            ]
            losses = [loss_of(rank, output) for output in outputs]
        return [tf.convert_to_tensor(tape.gradient(loss, x)) for loss in losses]

    def in_one_process(ranks):
        xs = {other: tf.constant(values(other, 6, dtype="float64")) for other in ranks}
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(xs)
            shares = tf.split(sum(xs.values()), len(ranks))
            outputs = [
                [tf.concat([x[: other + 1] for other, x in xs.items()], 0)] * len(ranks),
                [tf.concat([x**2 for x in xs.values()], 0)] * len(ranks),
                [xs[1]] * len(ranks),
                [share[:1] for share in shares],
                [6 * share / len(ranks) for share in shares],
            ]
            totals = [sum(map(loss_of, ranks, each)) for each in outputs]
        return [tape.gradient(total, xs[rank], unconnected_gradients="zero") for total in totals]

    rank = hvd.rank()
    own = tf.constant(values(rank, 6, dtype="float64"))
    expected = in_one_process(range(hvd.size()))
    for mode in MODES:
        assert_close(mode(gradients)(own, hvd.global_process_set), expected, 1e-12)
    with all_but_the_first() as others:
        if rank:
            assert_close(gradients(own, others), in_one_process(others.ranks), 1e-12)

    for op in hvd.Min, hvd.Max, hvd.Product, hvd.Adasum:
        with tf.GradientTape() as tape:
            tape.watch(own)
            result = hvd.allreduce(own, op=op)
        with pytest.raises(NotImplementedError, match=r"Average and Sum only.*stop_gradient"):
            tape.gradient(result, own)


def test_gradients_of_horovod_tensorflow_follow_horovods_rules():
    hvd = horovod.tensorflow

    def gradients(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            outputs = [
                hvd.allreduce(x, op=hvd.Sum, postscale_factor=2),
                hvd.grouped_allreduce([tf.constant(1), x * 5, x])[2],
                hvd.broadcast(x, 1),
                hvd.allgather(x[: rank + 1]),
                hvd.alltoall(x, splits=[1] * size)[0],
                hvd.reducescatter(x, op=hvd.Sum),
                hvd.allreduce(x, op=hvd.Max),
            ]
            losses = [tf.reduce_sum(output) * (rank + 1) for output in outputs]
        return [tf.convert_to_tensor(tape.gradient(loss, x)) for loss in losses]

    rank, size = hvd.rank(), hvd.size()
    weights, places = np.arange(1.0, size + 1), np.arange(4)
    owners = np.concatenate(
        [[weights[r]] * len(s) for r, s in enumerate(np.array_split(places, size))]
    )
    expected = [
        np.full(4, 2 * weights.sum()),
        np.full(4, weights.mean()),
        np.full(4, weights.mean() * (rank == 1)),
        weights.mean() * (places <= rank),
        np.pad(weights, (0, 4 - size)),
        owners * size,
        np.full(4, weights.max()),
    ]
    for mode in MODES:
        assert_close(mode(gradients)(tf.ones(4)), expected)


def test_a_gradient_has_a_gradient():
    size = hvd.size()
    cubed = tf.function(lambda x: hvd.allreduce(x**3, op=hvd.Sum))
    x = tf.Variable(hvd.rank() + 1.0, dtype=tf.float64)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = cubed(x)
        slope = inner.gradient(y, x)
    assert_close([slope, outer.gradient(slope, x)], [3 * size * x**2, 6 * size * x])


def test_indexed_slices_stay_sparse():
    def reduce(rows):
        slices = tf.IndexedSlices(rows, tf.range(rank + 1), tf.constant([5, 2]))
        return hvd.grouped_allreduce([slices, rows[0], slices])

    rank, size = hvd.rank(), hvd.size()
    expected = sum(np.pad(values(r, r + 1, 2), [(0, 4 - r), (0, 0)]) for r in range(size)) / size
    for mode in MODES:
        sparse, dense, again = mode(reduce)(tf.constant(values(rank, rank + 1, 2)))
        assert isinstance(sparse, tf.IndexedSlices)
        found = map(tf.convert_to_tensor, (sparse, dense, again))
        assert_close(found, [expected, everyones(2).mean(0), expected])
    with pytest.raises(NotImplementedError, match="sparse_as_dense"):
        hvd.allreduce(sparse, op=hvd.Max)


def test_the_average_of_integer_slices_is_in_floats():
    def average(rows):
        return tf.convert_to_tensor(hvd.allreduce(tf.IndexedSlices(rows, tf.range(2), [2])))

    for mode, dtype in zip(MODES, (tf.int8, tf.int64), strict=True):
        found = mode(average)(tf.constant([1, hvd.rank()], dtype))
        assert found.dtype == (tf.ones([], dtype) / tf.ones([], dtype)).dtype
        assert_close([found], [[1, (hvd.size() - 1) / 2]])


def test_ranks_may_reach_a_graphs_collectives_in_any_order():
    order = np.random.default_rng(hvd.rank()).permutation(24).tolist()

    @tf.function
    def shuffled(inputs):
        named = {key: hvd.allreduce(inputs[key] * 1, name=f"sum {key}") for key in order}
        return named, {key: hvd.allgather(inputs[key]) for key in order}

    @tf.function
    def one_rank_is_late_with_each(a, b):
        def late(x):
            return tf.numpy_function(lambda x: time.sleep(0.2) or x, [x], x.dtype, stateful=False)

        a, b = (late(a), b) if hvd.rank() else (a, late(b))
        return hvd.allreduce(a, name="a"), hvd.allreduce(b, name="b")

    inputs = [tf.constant(values(hvd.rank(), 2) + key) for key in range(24)]
    for _ in range(3):
        means, gathered = shuffled(inputs)
        for key in order:
            assert_close(
                [means[key], gathered[key]],
                [everyones(2).mean(0) + key, everyones(2).ravel() + key],
            )
    assert_close(one_rank_is_late_with_each(*inputs[:2]), [means[0], means[1]])


def test_loops_branches_nested_functions_and_unused_results():
    bias = tf.Variable(0.0)
    total = tf.function(lambda x: hvd.allreduce(x + bias, op=hvd.Sum))

    @tf.function
    def program(x):
        if rank == 0:  # which shifts the numbers that TensorFlow gives to later nodes
            tf.debugging.assert_non_negative(tf.abs(x))
        seen_by_one = hvd.allreduce(tf.constant(3.0), op=hvd.Sum)
        steps = tf.TensorArray(tf.float32, 20)
        for step in tf.range(20):
            steps = steps.write(step, hvd.allreduce(x + tf.cast(step, tf.float32), name="step"))
        branch = tf.cond(x >= 0, lambda: hvd.allreduce(x, op=hvd.Max), lambda: x)
        direct = hvd.allreduce(x + bias, op=hvd.Min)
        return steps.stack(), branch, direct, total(x), total(2 * x), seen_by_one if rank else 0.0

    rank, size = hvd.rank(), hvd.size()
    if rank == 1:
        program.get_concrete_function(tf.TensorSpec(None))
    ranks = np.arange(size)
    expected = ranks.mean() + np.arange(20), size - 1, 0, ranks.sum(), 2 * ranks.sum()
    for _ in range(5):
        assert_close(program(tf.constant(float(rank))), [*expected, 3 * size if rank else 0])


def test_mistakes_are_tensorflows_errors():
    rank, invalid = hvd.rank(), tf.errors.InvalidArgumentError
    for mode in MODES:
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"'wide'.*float32\[2\]"):
            mode(lambda: hvd.allreduce(tf.ones(1 + rank), name="wide"))()
        with pytest.raises(invalid, match="0-d"):
            mode(lambda: hvd.allgather(1.0))()
        with pytest.raises(invalid, match="add up to more than the 1 rows"):
            mode(lambda: hvd.alltoall([1.0], splits=[1] * hvd.size()))()
        assert mode(lambda: hvd.allreduce(1, op=hvd.Sum))() == hvd.size()
    with pytest.raises(invalid, match="dtype string"):
        hvd.broadcast("text", 0)
    with pytest.raises(invalid, match="root_rank is 7"):
        hvd.broadcast(1, 7)
    with pytest.raises(ValueError, match="jit_compile=False"):
        tf.function(hvd.allreduce, jit_compile=True)(tf.ones(1))
    with pytest.raises(NotImplementedError, match="TF1 graphs"), tf.Graph().as_default():
        hvd.allreduce(tf.ones(1))
    with pytest.raises(AttributeError, match="elastic state for PyTorch and NumPy only"):
        _ = hvd.elastic
    with pytest.raises(TypeError, match="TF1 and of tf_keras"):
        hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer())


def test_process_sets_facts_and_objects():
    rank, size = hvd.rank(), hvd.size()
    included = tf.function(lambda: hvd.process_set_included_op(1))
    assert included() == -2
    with all_but_the_first() as others:
        for mode in MODES:
            facts = hvd.size_op, hvd.rank_op, hvd.local_size_op, hvd.local_rank_op
            found = [mode(fact)() for fact in facts] + [mode(hvd.size_op)(1), included()]
            assert found == [
                size,
                rank,
                hvd.local_size(),
                hvd.local_rank(),
                size - 1,
                int(rank > 0),
            ]
            if rank:
                assert mode(lambda: hvd.allreduce(1, op=hvd.Sum, process_set=others))() == size - 1
        if not rank:
            with pytest.raises(ValueError, match="rank 0 is not in"):
                hvd.allreduce(1, process_set=others)
    assert hvd.allgather_object(rank, None, "ranks") == [*range(size)]
    assert hvd.broadcast_object_fn(1)({"rank": rank}) == {"rank": 1}


def test_broadcast_variables():
    for mode in MODES:
        layer = keras.layers.Dense(2, dtype="mixed_bfloat16", kernel_initializer="ones")
        layer.build((1,))
        layer.kernel.assign(layer.kernel * (hvd.rank() + 0.001))
        variables = [*layer.variables, tf.Variable(hvd.rank())]
        mode(functools.partial(hvd.broadcast_variables, variables, 1))()
        assert_close(variables, [[[1.001, 1.001]], [0, 0], 1], 1e-7)


def test_join():
    @tf.function
    def count_and_join():
        count = hvd.allreduce(1, op=hvd.Sum, name="count")
        if rank == 1:
            with tf.control_dependencies([count]):
                count += hvd.allreduce(10, op=hvd.Sum, name="more")
        return count, hvd.join(), hvd.allreduce(1, op=hvd.Sum, name="after")

    rank, size = hvd.rank(), hvd.size()
    assert count_and_join() == (size + 10 * (rank == 1), 1, size)
    if rank == 0:
        x = tf.Variable(tf.ones(2 * size))
        with tf.GradientTape() as tape:
            share = hvd.reducescatter(x)
        assert_close([tape.gradient(share, x)], [(np.arange(2 * size) < 2) / size])
    assert hvd.join() == 0


def make_variables():
    random = np.random.default_rng(0)
    return [
        tf.Variable(random.normal(size=shape), dtype=tf.float32)
        for shape in [(3, 2), (2,), (9, 2), ()]
    ]


def loss_of(variables, x, y):
    kernel, bias, table, _unused = variables
    looked_up = tf.gather(table, tf.cast(tf.abs(x[:, 0]) * 2, tf.int32))
    return tf.reduce_mean((tf.tanh(x @ kernel + bias) + looked_up - y) ** 2)


def train(mode, data, wrap_tape=None, optimizer=None, clips=False):
    @mode
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(variables, x, y)
        *gradients, unused = (wrap_tape(tape) if wrap_tape else tape).gradient(loss, variables)
        assert unused is None
        gradients = tf.clip_by_global_norm(gradients, 100.0)[0] if clips else gradients
        if optimizer:
            optimizer.apply_gradients(zip(gradients, variables, strict=False))
            return
        for gradient, variable in zip(gradients, variables, strict=False):
            variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))

    variables = make_variables()
    for number in range(3):
        step(*data(number))
    return variables


def own(step):
    return batch(hvd.rank(), step)


def test_the_tape_trains_as_one_process():
    expected = train(MODES[0], combined)
    for mode in MODES:
        for options in {}, {"sparse_as_dense": True, "groups": 2}, {"gradient_predivide_factor": 3}:
            found = train(mode, own, lambda tape: hvd.DistributedGradientTape(tape, **options))  # noqa: B023
            assert_trained_as(found, expected)


def test_gradients_are_reduced_once_by_tape_and_optimizer_together():
    def summing_tape(tape):
        return hvd.DistributedGradientTape(tape, op=hvd.Sum)

    expected = train(MODES[0], combined)
    for mode in MODES:
        for tape, clips in (None, False), (summing_tape, False), (summing_tape, True):
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1 / hvd.size()), op=hvd.Sum)
            with no_warnings():
                assert_trained_as(train(mode, own, tape, optimizer, clips), expected)

    x = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    with tf.GradientTape(persistent=True) as tape:
        loss = x * (hvd.rank() + 1)
    total = summing_tape(tape).gradient(loss, x)  # to be logged, say
    optimizer.apply([tape.gradient(loss, x)], [x])
    assert -x == total == sum(range(hvd.size() + 1))
    optimizer.apply([hvd.allreduce(tape.gradient(loss, x), op=hvd.Sum)], [x])
    assert -x == 2 * total


def test_an_optimizer_leaves_alone_what_a_tape_has_kept_local():
    def step():
        with tf.GradientTape() as tape:
            loss = (mine + shared) * (rank + 1)
        tape = hvd.DistributedGradientTape(tape)
        tape.register_local_source(mine)
        optimizer.apply([1 * one for one in tape.gradient(loss, [mine, shared])], [mine, shared])

    rank, size = hvd.rank(), hvd.size()
    for mode in MODES:
        mine, shared = tf.Variable(10.0 * rank), tf.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
        with no_warnings():
            mode(step)()
        assert_close([mine, shared], [10 * rank - (rank + 1) / size, -(size + 1) / 2])


def test_the_callback_covers_every_optimizer_of_a_model():
    class TwoPlayers(keras.Model):
        def train_step(self, _):
            self.other.apply([tf.constant(1.0)], self.trainable_weights)
            return {"loss": tf.constant(0.0)}

    model = TwoPlayers()
    model.add_weight((), "zeros")
    model.built = True
    model.other = keras.optimizers.SGD(1.0, momentum=0.5)
    if hvd.rank() == 1:
        model.train_step(None)
    hvd.DistributedOptimizer(model.other)
    model.compile()
    with no_warnings():
        model.fit(
            np.ones(1),
            verbose=0,
            callbacks=[roundel.keras.callbacks.BroadcastGlobalVariablesCallback(1)],
        )
    assert model.get_weights() == [-2.5]


def test_a_gradient_that_some_ranks_lack():
    def gradients(lacking="none", **options):
        with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
            rare = tf.reduce_sum(tf.gather(table, [1])) + lone if hvd.rank() == 1 else 0.0
            loss = 2 * shared + rare
        return tape.gradient(
            loss, {"lone": lone, "shared": shared, "table": table}, unconnected_gradients=lacking
        )

    lone, shared, table = tf.Variable(1.0, name="lone"), tf.Variable(1.0), tf.Variable([1.0, 1.0])
    share = 1 / hvd.size()
    assert_close(map(tf.convert_to_tensor, gradients().values()), [share, 2, [0, share]])
    assert_close(
        tf.function(gradients)("zero", sparse_as_dense=True).values(), [share, 2, [0, share]]
    )
    table = tf.constant([1.0, 1.0])
    with pytest.raises(tf.errors.FailedPreconditionError, match="'lone:0'"):
        tf.function(gradients)()


def test_local_sources():
    def gradients():
        with tf.GradientTape() as tape:
            loss = (tf.reduce_sum(layer.kernel) + mine + shared) * (hvd.rank() + 1)
        tape = hvd.PartialDistributedGradientTape(tape, local_layers=layer)
        tape.register_local_source(mine)
        lists = tape.get_local_and_global_gradients(loss, [mine, shared, layer.kernel])
        assert [[id(source) for source, _ in one] for one in lists] == [
            [id(mine), id(layer.kernel)],
            [id(shared)],
        ]
        return [gradient for one in lists for _, gradient in one]

    layer, mine, shared = keras.layers.Dense(1), tf.Variable(1.0), tf.Variable(1.0)
    layer.build((1,))
    share = (hvd.rank() + 1) / hvd.size()
    for mode in MODES:
        assert_close(mode(gradients)(), [share, [[share]], (hvd.size() + 1) / 2])


def test_keras_does_without_xla_where_a_gpu_would_turn_it_on():
    def compiled(optimizer, **options):
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
        with mock.patch("tensorflow.config.list_physical_devices", return_value=[gpu]):
            model.compile(optimizer, "mse", **options)
        return model

    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    assert not compiled(hvd.DistributedOptimizer(keras.optimizers.SGD())).jit_compile
    assert compiled(keras.optimizers.SGD()).jit_compile
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD()), jit_compile=True)
    hvd.broadcast_variables(model.weights, 0)
    with pytest.raises(ValueError, match="jit_compile=False"):
        model.fit(*own(0), verbose=0)


def test_init_leaves_each_rank_one_gpu():
    with (
        mock.patch("tensorflow.config.get_visible_devices", return_value=["first", "second"]),
        mock.patch("tensorflow.config.set_visible_devices") as choose,
    ):
        hvd.init()
    choose.assert_called_once_with(["first", "second", "first"][hvd.rank()], "GPU")


def test_horovods_modules_are_aliases():
    for alias, ours in (
        (horovod.tensorflow, hvd),
        (horovod.tensorflow.keras, roundel.keras),
        (horovod.tensorflow.keras.callbacks, roundel.keras.callbacks),
        (horovod.keras.callbacks, roundel.keras.callbacks),
    ):
        for name in {*ours.__all__} - {"callbacks"}:
            differs = ours is hvd and name in with_horovods_gradients.__all__
            assert getattr(alias, name) is getattr(
                with_horovods_gradients if differs else ours, name
            )
    assert horovod.tensorflow.SyncBatchNormalization is roundel.keras.SyncBatchNormalization
    assert horovod.keras.load_model is roundel.keras.load_model
    optimizer = keras.optimizers.SGD()
    horovod.keras.DistributedOptimizer(
        optimizer, None, "", "", hvd.Compression.none, False, 1, 0, 0, 2
    )
    assert optimizer.gradient_accumulation_steps is None


def test_the_example_learns():
    digits = example("tensorflow")
    model = digits["train"](epochs=3)
    assert digits["accuracy"](model) > 0.8
    assert_same_everywhere(model.get_weights())


def test_the_compressors_that_a_stored_state_names_are_found():
    for name, expected in (
        ("FP16Compressor", hvd.Compression.fp16),
        ("BF16Compressor", hvd.Compression.bf16),
        ("Compression", hvd.Compression),
    ):
        as_released = f"croundel.tensorflow._compression\n{name}\np0\n.".encode()
        assert pickle.loads(as_released) is expected
