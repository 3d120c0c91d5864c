"""What Roundel relies on in each private name of Keras."""

from unittest import mock

import keras
import numpy as np
from keras import ops

from roundel._compat import keras as compat


def values(tensor):
    return ops.convert_to_numpy(tensor).tolist()


def test_an_optimizer_shows_its_variables_its_passes_and_their_sums():
    variables = [keras.Variable([0.0]), keras.Variable([0.0])]
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=3)
    for _ in range(2):
        optimizer.apply([ops.ones(1), 2 * ops.ones(1)], variables)
    assert list(map(id, compat.variables_of(optimizer))) == list(map(id, variables))
    assert (values(compat.passes_of(optimizer)), values(optimizer.iterations)) == (2, 0)
    assert list(map(values, compat.accumulators_of(optimizer, variables[::-1]))) == [[4], [2]]


def test_sgd_and_rmsprop_show_their_velocities():
    for kind in keras.optimizers.SGD, keras.optimizers.RMSprop:
        variable, optimizer = keras.Variable([0.0]), kind(momentum=0.5)
        optimizer.apply([ops.ones(1)], [variable])
        (velocity,) = compat.velocities_of(optimizer)
        assert abs(values(velocity)[0]) == abs(values(variable)[0]) > 0  # it includes the rate


def test_compile_asks_one_method_what_auto_means():
    model = keras.Sequential([keras.layers.Identity()])
    for answer in True, False:
        with mock.patch.object(keras.Model, compat.RESOLVE_AUTO_JIT, return_value=answer):
            model.compile(jit_compile="auto")
        assert model.jit_compile is answer


def test_batch_normalization_takes_its_moments_from_a_subclass():
    @compat.overrides_moments
    class Layer(keras.layers.BatchNormalization):
        def moments(self, inputs, mask):
            mean, variance = compat.local_moments(self, inputs, mask)
            return mean + 10, variance

    layer = Layer(momentum=0)
    layer(np.array([[1], [5]], np.float32), training=True)
    assert list(compat.reduction_axes_of(layer)) == [0]
    assert (values(layer.moving_mean), values(layer.moving_variance)) == ([13], [4])


def test_a_layer_can_tell_when_only_its_shape_is_wanted():
    seen = []

    class Layer(keras.layers.Layer):
        def call(self, inputs):
            seen.append(compat.is_finding_shapes())
            return inputs

    layer = Layer()
    layer(keras.Input([1]))
    assert seen[-1]
    layer(ops.ones([1, 1]))
    assert not seen[-1]
