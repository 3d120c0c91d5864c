"""roundel.keras on whichever back end KERAS_BACKEND names, with stock Keras as the oracle."""

import copy
import zipfile

import keras
import numpy as np
import pytest
from keras import layers

import roundel.keras as hvd
from support.frameworks import (
    all_but_the_first,
    assert_close,
    assert_same_everywhere,
    assert_trained_as,
    batch,
    combined,
    example,
    no_warnings,
)
from support.keras_models import ERROR, Broadcast, fit, make_model, own, own_folder, sgd, state_of
from support.ranks import first_on


def test_fit_with_default_arguments_is_one_process_and_survives_a_save():
    def adam():
        return keras.optimizers.Adam(0.05, global_clipnorm=0.5)

    if hvd.rank() == 0:
        make_model()  # so that this rank's layers get other numbers
    optimizer = adam()
    assert hvd.DistributedOptimizer(optimizer) is optimizer
    with no_warnings():
        model = fit(make_model(), optimizer, own)
    expected = fit(make_model(), adam(), combined)
    assert_trained_as(state_of(model), state_of(expected))

    with own_folder() as folder:
        model.save(folder / "model.keras")
        assert b"roundel" not in zipfile.ZipFile(folder / "model.keras").read("config.json").lower()
        assert_close(state_of(keras.models.load_model(folder / "model.keras")), state_of(model), 0)
        # As in Horovod's examples: one rank loads, and the others start afresh.
        resumed = hvd.load_model(folder / "model.keras") if hvd.rank() == 1 else make_model(7)
    fresh = None if hvd.rank() == 1 else hvd.DistributedOptimizer(adam())
    with no_warnings():
        fit(resumed, fresh, own, range(4, 8), callbacks=[Broadcast(1)])
    assert_trained_as(state_of(resumed), state_of(fit(expected, None, combined, range(4, 8))))


@first_on("torch")
def test_wrapping_keeps_the_state_of_an_optimizer_that_has_run():
    model, expected = (fit(make_model(), sgd(), combined) for _ in range(2))
    hvd.DistributedOptimizer(hvd.DistributedOptimizer(model.optimizer, op=hvd.Sum))
    model.train_on_batch(*own(9))
    expected.train_on_batch(*combined(9))
    assert_trained_as(state_of(fit(model, None, own)), state_of(fit(expected, None, combined)))


@first_on("torch", "jax")
def test_weights_that_differ_are_made_equal():
    expected = state_of(fit(make_model(), sgd(), combined))
    with pytest.warns(RuntimeWarning, match=r"different weights \('.*kernel' is the first"):
        model = fit(make_model(hvd.rank(), is_built=False), hvd.DistributedOptimizer(sgd()), own)
    assert_trained_as(state_of(model), expected)
    model = make_model(hvd.rank() != 1, is_built=False)
    with no_warnings():
        fit(model, hvd.DistributedOptimizer(sgd()), own, callbacks=[Broadcast(1)])
    assert_trained_as(state_of(model), expected)


@first_on("torch")
def test_frozen_weights_and_state_that_differ_are_made_equal():
    class Lazy(keras.Model):
        def __init__(self, seed):
            super().__init__()
            self.frozen, self.head = (
                make_model(seed, is_built=False).layers[0],
                make_model(is_built=False).layers[1],
            )
            self.frozen.trainable = False

        def call(self, x):
            return self.head(self.frozen(x))

    with pytest.warns(RuntimeWarning, match="kernel' is the first"):
        model = fit(Lazy(hvd.rank()), hvd.DistributedOptimizer(sgd()), own)
    assert_trained_as(state_of(model), state_of(fit(Lazy(0), sgd(), combined)))

    velocity = model.optimizer.momentums[0]
    velocity.assign(velocity + hvd.rank())
    with pytest.warns(RuntimeWarning, match="momentum' is the first"):
        assert_same_everywhere(state_of(fit(model, None, own)))

    model = Lazy(hvd.rank())
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    with pytest.warns(RuntimeWarning, match="different weights"):
        model.train_on_batch(*own(0))
    assert_same_everywhere(state_of(model))


@first_on("torch")
def test_an_optimizer_of_optimizers():
    def several(wrap=lambda optimizer: optimizer):
        parts = keras.optimizers.OptimizerMap(wrap(sgd()), {".*bias": wrap(sgd(0.01))})
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.MultiOptimizer(parts))

    def overflowing(rank, step):
        x, y = batch(rank, step)
        return x, y * (1e36 if (rank, step) == (1, 1) else 1)

    if not hasattr(keras.optimizers, "MultiOptimizer"):  # in the oldest release
        return
    expected = fit(make_model(), several(), lambda step: combined(step, overflowing)).get_weights()
    for optimizer in hvd.DistributedOptimizer(several()), several(hvd.DistributedOptimizer):
        model = fit(make_model(), optimizer, lambda step: overflowing(hvd.rank(), step))
        assert_trained_as(model.get_weights(), expected)


def test_rates_that_differ_raise():
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.5 if hvd.rank() else 0.25)
    with pytest.raises(ERROR, match=r"0.25 on rank 0 but 0.5 on rank 1.*MetricAverageCallback"):
        fit(make_model(), hvd.DistributedOptimizer(sgd()), own, callbacks=[schedule])


@first_on("torch", "jax")
def test_accumulation():
    def two_at_once(step):
        return tuple(
            map(np.concatenate, zip(combined(2 * step), combined(2 * step + 1), strict=True))
        )

    expected = fit(make_model(), sgd(clipvalue=0.2), two_at_once, range(3)).get_weights()
    for optimizer in (
        hvd.DistributedOptimizer(sgd(clipvalue=0.2, gradient_accumulation_steps=2)),
        hvd.DistributedOptimizer(sgd(0.05, clipvalue=0.4), backward_passes_per_step=2),
    ):
        model = make_model()
        model.compile(optimizer, "mse")
        model.train_on_batch(*own(0))
        so_far = keras.ops.convert_to_numpy(optimizer._accumulated_gradients[0])
        assert len({*hvd.allgather_object(so_far.tobytes())}) == hvd.size()  # it has not been sent
        with no_warnings():
            # After an epoch, any one rank's state is enough to go on from.
            assert_same_everywhere(state_of(fit(model, None, own, range(1, 3))))
            assert_trained_as(fit(model, None, own, range(3, 6)).get_weights(), expected)
    with pytest.raises(ValueError, match="gradient_accumulation_steps=2; give only one"):
        hvd.DistributedOptimizer(optimizer, backward_passes_per_step=3)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    def with_an_overflow(rank, step):
        x, y = batch(rank, step)
        return x, y * (1e30 if (rank, step) == (1, 1) else 0.01)

    def scaled(optimizer, data):
        model = make_model(middle=[layers.Activation("linear", dtype="mixed_float16")])
        model.dtype_policy = "mixed_float16"  # so that compile() adds the scaler
        return fit(model, optimizer, data)

    model = scaled(hvd.DistributedOptimizer(sgd()), lambda step: with_an_overflow(hvd.rank(), step))
    expected = scaled(sgd(), lambda step: combined(step, with_an_overflow))
    assert int(model.optimizer.iterations.numpy()) == 3
    assert_trained_as(state_of(model), state_of(expected), 2e-3)


def test_sync_batch_normalization():
    sync, stock = hvd.SyncBatchNormalization(momentum=0.5), layers.BatchNormalization(momentum=0.5)
    original = make_model(middle=[sync])
    original.compile(copy.deepcopy(hvd.DistributedOptimizer(sgd())), "mse")
    model = fit(copy.deepcopy(original), None, own)
    assert_trained_as(
        state_of(model), state_of(fit(make_model(middle=[stock]), sgd(), combined)), 1e-4
    )
    if hvd.rank() == 0:
        model.predict(own(0)[0], verbose=0)

    def uneven(rank, step):
        x = batch(rank, step, 4 * rank + 1)[0] + 1000
        return x, x[:, 0] > 999.5

    x, mask = uneven(hvd.rank(), 0)
    all_x, all_masks = combined(0, uneven)
    found = hvd.SyncBatchNormalization()(x, training=True, mask=keras.ops.convert_to_tensor(mask))
    kept = all_x[all_masks].astype(float)
    expected = (x - kept.mean(0)) / np.sqrt(kept.var(0) + 1e-3)
    assert_close([keras.ops.convert_to_numpy(found)], [expected], 1e-3)

    mixed = make_model(middle=[hvd.SyncBatchNormalization(), layers.BatchNormalization()])
    with own_folder() as folder:
        mixed.save(folder / "model.keras")
        for load, first in (hvd.load_model, type(sync)), (keras.models.load_model, type(stock)):
            assert [*map(type, load(folder / "model.keras").layers[1:3])] == [first, type(stock)]


def test_gradients_from_elsewhere_local_variables_and_process_sets():
    def step(optimizer, variables):
        gradients = [keras.ops.ones(variable.shape) * (rank + 1) for variable in variables]
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return [-keras.ops.convert_to_numpy(variable).item() for variable in variables]

    rank, size = hvd.rank(), hvd.size()
    layer = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(rank))
    layer.build((1,))
    variables = [keras.Variable(0.0), keras.Variable(float(rank)), layer.kernel]
    optimizer = hvd.PartialDistributedOptimizer(sgd(1.0), local_layers=[layer])
    optimizer.register_local_var(variables[1])
    mine = (rank + 1) / size - rank
    with no_warnings():
        assert_close(step(optimizer, variables), [(size + 1) / 2, mine, mine])
    with all_but_the_first() as others:
        optimizer = hvd.DistributedOptimizer(sgd(1.0), op=hvd.Sum, process_set=others)
        assert step(optimizer, [keras.Variable(0.0)]) == [sum(range(2, size + 1)) if rank else 1]


@first_on("torch")
def test_models_that_differ_are_named():
    odd = layers.Dense(5 + hvd.rank(), name="odd")
    with pytest.raises(ERROR, match=r"'.*/kernel'.*float32\[6, 2\]"):
        fit(make_model(middle=[odd]), hvd.DistributedOptimizer(sgd()), own)
    extra = [layers.Dense(5) for _ in range(hvd.rank())]
    with pytest.raises(ERROR, match="different numbers of variables"):
        fit(make_model(middle=extra), hvd.DistributedOptimizer(sgd()), own)


@first_on("torch")
def test_the_rate_and_metric_callbacks():
    class Slope(layers.Layer):
        """With a loss that is its output, its weight has a gradient of 1."""

        def build(self, shape):
            self.weight = self.add_weight((), "zeros")

        def call(self, x):
            return x + self.weight

    def output_as_loss(_, output):
        return output

    rank, size = hvd.rank(), hvd.size()
    model = keras.Sequential([keras.Input([1]), Slope()])
    model.compile(hvd.DistributedOptimizer(sgd(0.3)), output_as_loss)
    callbacks = [
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.3, 2),
        hvd.callbacks.LearningRateScheduleCallback(0.3, 0.5, start_epoch=2),
        best := hvd.callbacks.BestModelCheckpoint("loss"),
    ]
    with own_folder() as folder:
        best.filepath = folder / "best.keras"
        x = np.full((2, 1), rank, "float32")
        history = model.fit(x, x, 1, 4, 0, callbacks).history
        assert (folder / "best.keras").exists()

    rates = [0.3 * (1 + step / 4 * (size - 1)) / size for step in (1, 2, 3, 4)] + [
        0.3,
        0.3,
        0.15,
        0.15,
    ]
    # With the correction, the velocity is a sum of gradients alone, times the present rate.
    weights = -np.cumsum([0] + [rate * (1 - 0.9**step) / 0.1 for step, rate in enumerate(rates, 1)])
    assert_close([model.get_weights()[0], history["lr"]], [weights[-1], rates[1::2]])
    assert_close([history["loss"]], [weights[:-1].reshape(4, 2).mean(1) + (size - 1) / 2])
    assert_same_everywhere([history["loss"]])

    model.compile(hvd.DistributedOptimizer(sgd(0.3)), output_as_loss, steps_per_execution=2)
    history = model.fit(x, x, 1, 2, 0, callbacks[1:2]).history
    assert_close([history["lr"]], [rates[1:4:2]])


def test_plain_values():
    rank, size = hvd.rank(), hvd.size()
    assert hvd.allreduce(float(rank), "mean") == (size - 1) / 2
    assert hvd.allreduce(
        np.float32(0.1), op=hvd.Max, compression=hvd.Compression.fp16
    ) == np.float16(0.1)
    assert hvd.broadcast(keras.Variable(float(rank)), 1) == 1
    assert hvd.allgather([rank]).tolist() == [*range(size)]
    assert hvd.reducescatter(keras.ops.arange(size), op=hvd.Sum).tolist() == [rank * size]


@first_on("tensorflow")
def test_the_example_learns():
    model, accuracy = example("keras")["train"](epochs=3)
    assert accuracy > 0.8
    assert_same_everywhere(model.get_weights())
