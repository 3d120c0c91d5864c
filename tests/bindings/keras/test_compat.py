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


def test_a_layer_can_tell_that_it_is_being_called_and_shows_its_own_state():
    class Layer(keras.layers.Layer):
        def call(self, inputs):
            return inputs * int(compat.is_in_layer())

    assert (values(Layer()(ops.ones(1))), compat.is_in_layer()) == ([1], False)
    norm = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Sequential([norm])])
    norm.build((1, 1))
    norm.gamma.trainable = False
    assert compat.layers_in(model) == [model, model.layers[0], norm]
    assert [one.name for one in compat.state_of(norm)] == ["moving_mean", "moving_variance"]
    assert getattr(keras.layers.BatchNormalization, compat.MOMENTS)(norm, ops.ones([1, 1]), None)


def test_masks_are_found_on_tensors_and_multiply_weights():
    masked = keras.layers.Masking()(np.array([[[0], [2]]], "float32"))
    assert (values(compat.mask_of(masked)), compat.mask_of(ops.ones(1))) == ([[False, True]], None)
    weights, mask = ops.array([2.0, 3.0]), ops.array([0.0, 1.0])
    assert values(compat.masked_weights(weights, mask, "float32")) == [0, 3]
    assert compat.masked_weights(None, None, "float32") is None


def test_the_way_of_a_fit():
    class Model(keras.Model):
        def call(self, inputs):
            self.add_loss(ops.sum(self.weight * 0) + 1)
            return inputs

        def evaluate(self, **options):
            return {"is_validation": options[compat.IS_VALIDATION]}

    def look(batch, logs):
        pairs = zip(model.metrics_variables, compat.metric_values_of(model), strict=True)
        counts.extend(values(value) for one, value in pairs if one is compat.sample_count_of(model))

    model, counts, x = Model(), [], np.ones((4, 1), "float32")
    model.weight = model.add_weight((), "zeros")
    model.compile("sgd", "mse")
    assert getattr(model, compat.RESTORED_EPOCH) is None
    setattr(model, compat.RESTORED_EPOCH, 1)
    setattr(model, compat.ADDED_LOSS, lambda loss: 10 * loss)
    setattr(model, compat.FINAL_LOGS, lambda logs: {"final": logs["loss"]})
    compat.wrap_compiled_losses(model, lambda loss: lambda *arguments: loss(*arguments) + 100)
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=look)
    history = model.fit(x, x, 2, 2, 0, [watch], validation_data=(x, x)).history
    assert (history, counts) == ({"final": [110], "val_is_validation": [1]}, [2, 4])


def test_an_h5_file_has_a_config_that_may_hold_more():
    model = keras.Sequential([keras.layers.Identity()], name="saved")
    config = compat.h5_configs.model_metadata(model)["model_config"]
    assert compat.h5_configs.model_from_config(config | {"more": "text"}).name == "saved"


def test_the_loss_of_each_output_has_a_name():
    inputs, x = keras.Input([1]), ops.ones([1, 1])
    model = keras.Model(inputs, [keras.layers.Identity(name=name)(inputs) for name in "ab"])
    model.compile(loss=["mse", "mse"])
    model.compute_loss(x, [x, x], [x, x])
    assert compat.output_loss_names(model) == {"a_loss", "b_loss"}
