"""fit() and evaluate() on several ranks, against stock Keras with the combined batches."""

import contextlib
import pickle

import keras
import numpy as np
import pytest
from keras import callbacks, layers, losses, metrics, ops

import roundel.keras as hvd
from support.frameworks import (
    all_but_the_first,
    assert_close,
    assert_same_everywhere,
    assert_trained_as,
    batch,
    combined,
    no_warnings,
)
from support.keras_models import (
    BACKEND,
    ERROR,
    Broadcast,
    fit,
    make_model,
    own,
    own_folder,
    sgd,
    shared_folder,
    state_of,
)
from support.ranks import first_on


def assert_logged_as(found, expected):
    assert sorted(found) == sorted(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, 1e-5, 1e-5, err_msg=key)
    assert_same_everywhere(found[key] for key in expected)


def labelled(rank, step, rows=None):
    x, noise = batch(rank, step, rows or rank + 2)
    return x, (x[:, :1] + noise[:, :1] > rank).astype("float32")


def held_out(rank, _=0):
    """Shards of different sizes, on which the loss rises as the model learns."""
    x, y = labelled(rank, 9, 4 * (rank + 1))
    return x, 1 - y


class Hits(metrics.TruePositives):
    def result(self):
        return super().result() + 0  # on PyTorch, stock Keras logs a view that validation changes


def classifier(optimizer):
    inputs = keras.Input([3])
    # The statistics move, but leave the gradients as those of one process.
    features = inputs + 0 * layers.BatchNormalization(momentum=0.5)(inputs)
    model = keras.Model(inputs, layers.Dense(1, "sigmoid", kernel_initializer="zeros")(features))
    scores = metrics.AUC(8, name="auc"), Hits(0.3, name="hits")
    model.compile(optimizer, "binary_crossentropy", metrics=[*scores])
    return model


@first_on("torch", "tensorflow")
def test_stock_callbacks_and_evaluate_see_all_ranks():
    def train(optimizer, data, validation, folder):
        stock = [
            callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
            callbacks.EarlyStopping(patience=2, restore_best_weights=True),
            callbacks.ModelCheckpoint(
                folder / "best.weights.h5", save_best_only=True, save_weights_only=True
            ),
            callbacks.CSVLogger(folder / "log.csv", append=True),
        ]
        options = {"validation_data": validation, "validation_batch_size": 4, "callbacks": stock}
        model = fit(classifier(optimizer), None, data, range(2), epochs=9, **options)
        restored = model.get_weights()
        model.load_weights(folder / "best.weights.h5")
        assert_close(model.get_weights(), restored, 0)
        return model, np.loadtxt(folder / "log.csv", delimiter=",", skiprows=1), stock[2].best

    def evaluate(model, data):
        return model.evaluate(*data, batch_size=4, verbose=0, return_dict=True)

    rank, whole = hvd.rank(), combined(0, held_out)
    with shared_folder() as shared, own_folder() as folder:
        optimizer = hvd.DistributedOptimizer(sgd())
        model, table, best = train(optimizer, lambda s: labelled(rank, s), held_out(rank), shared)
        expected, *written = train(sgd(), lambda s: combined(s, labelled), whole, folder)
    history = expected.history.history
    assert len(history["loss"]) < 9
    assert history["learning_rate"][-1] < history["learning_rate"][0]
    assert_logged_as(model.history.history, history)
    assert_close([table, best], written)
    assert_same_everywhere(model.get_weights())
    for found, weight in zip(model.get_weights(), expected.weights, strict=True):
        if weight.name != "moving_variance":  # which is within each rank's batch
            assert_close([found], [ops.convert_to_numpy(weight)])

    scores, of_shard = evaluate(expected, whole), evaluate(expected, held_out(rank))
    assert scores["hits"] > of_shard["hits"] or rank
    assert_logged_as(evaluate(model, held_out(rank)), scores)
    assert_logged_as(evaluate(model, whole), scores)
    for alone in 0, 0, 1, 0:
        if rank == alone:
            assert_close(evaluate(model, held_out(rank)).values(), of_shard.values())
        hvd.barrier()
    assert_logged_as(evaluate(model, held_out(rank)), scores)
    if rank == 0:  # which must not be paired with the others' next call
        assert_close(evaluate(model, held_out(0)).values(), of_shard.values())
    assert_close(evaluate(model, whole).values(), scores.values())
    hvd.barrier()
    if rank == 1:  # now the ranks evaluate different models
        for one in model, expected:
            one.layers[-1].bias.assign([1.0])
    assert_close(evaluate(model, whole).values(), evaluate(expected, whole).values())


@first_on("torch", "jax")
def test_the_loss_is_the_mean_over_all_ranks_tokens_weights_rows_and_steps():
    class Penalty(layers.Layer):
        def call(self, x):
            self.add_loss(ops.mean(ops.square(x)))
            return x

    def tokens(rank, step):
        random, rows = np.random.default_rng([rank, step]), rank + 2
        words = random.integers(1, 4, (rows, 5)) * (np.arange(5) <= 2 * rank)
        classes = np.where(random.random((rows, 5)) < 0.6 - 0.25 * rank, 3, words % 3)
        targets = random.normal(size=(rows, 5, 3)).astype("float32")
        weights = random.random((rows, 5)).astype("float32") * (rank + 1)
        # Only the last rank has a second batch.
        count = rows if step == 0 or rank == hvd.size() - 1 else 0
        return words[:count], classes[:count], targets[:count], weights[:count]

    def repeated(rank, step):
        return [part[:1].repeat(rank + 5, 0) for part in tokens(rank, step)]

    def arguments(words, classes, targets, weights):
        labels = [classes, targets, targets, targets]
        by_output = [weights.copy() for _ in range(3)] + [np.ones(len(words), "float32")]
        return {"x": words, "y": labels, "sample_weight": by_output}

    def make(optimizer):
        def embedding(**options):
            return layers.Embedding(4, 3, keras.initializers.HeNormal(0), **options)(words)

        words = keras.Input([5], dtype="int32")
        outputs = [
            embedding(name="ignoring"),
            embedding(name="masked", mask_zero=True),
            embedding(name="weighted", mask_zero=True),
            Penalty(name="scalar")(embedding(embeddings_regularizer="l2")),
        ]
        model = keras.Model(words, outputs)
        by_output = [
            losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=3),
            "mse",
            losses.MeanSquaredError("mean_with_sample_weight"),
            lambda y_true, y_pred: ops.mean(ops.square(y_true - y_pred)),
        ]
        model.compile(optimizer, by_output)
        return model

    def train(model, data):
        batches = data(0), data(1)
        whole = map(np.concatenate, zip(*batches, strict=True))
        options = {"batch_size": len(batches[0][0]), "shuffle": False, "verbose": 0, "epochs": 2}
        return model.fit(**arguments(*whole), **options).history

    model, expected = make(hvd.DistributedOptimizer(sgd())), make(sgd())
    # In a graph, stock Keras logs each output's loss as if a short batch were a full one.
    expected.run_eagerly = BACKEND == "tensorflow"
    found = train(model, lambda step: tokens(hvd.rank(), step))
    assert_logged_as(found, train(expected, lambda step: combined(step, tokens)))
    assert_trained_as(state_of(model), state_of(expected))
    if BACKEND == "tensorflow":  # where rank 0 has a short batch, and rank 1 has none
        options = {"batch_size": 3, "verbose": 0, "return_dict": True}
        found = model.evaluate(**arguments(*repeated(hvd.rank(), 0)), **options)
        scores = expected.evaluate(**arguments(*combined(0, repeated)), **options)
        assert_close([found["scalar_loss"]], [scores["scalar_loss"]])


def test_ranks_draw_their_own_noise_and_a_rerun_repeats():
    class Noise(layers.Layer):
        def call(self, x):
            if BACKEND == "tensorflow":
                return __import__("tensorflow").random.uniform(ops.shape(x))
            return __import__("torch").rand(x.shape) if BACKEND == "torch" else x

        def compute_output_shape(self, shape):
            return shape

    def noise_of_first_step():
        keras.utils.set_random_seed(5)
        inputs = keras.Input([32])
        kinds = [layers.Dropout(0.5), layers.Dropout(0.5, seed=1), layers.GaussianNoise(1.0)]
        noisy = [kind(inputs) for kind in kinds + [Noise()] * (BACKEND != "jax")]
        head = layers.Dense(1, kernel_initializer="zeros")  # its gradient is its input
        model = keras.Model(inputs, head(layers.concatenate(noisy)))
        optimizer = hvd.PartialDistributedOptimizer(sgd(), local_layers=head)
        model.compile(optimizer, lambda _, output: output)
        split = ops.convert_to_numpy(keras.random.uniform([4], seed=keras.random.SeedGenerator()))
        model.train_on_batch(np.ones((1, 32), "float32"), np.ones(1, "float32"))
        return split, head.get_weights()[0].reshape(-1, 32)

    split, noise = noise_of_first_step()
    assert_same_everywhere([split])
    for kind in noise:
        assert len({*hvd.allgather_object(kind.tobytes())}) == hvd.size()
    assert_close(noise_of_first_step(), [split, noise], 0)


@first_on("torch")
def test_a_nan_on_one_rank_stops_all_at_that_batch():
    def poisoned(rank, step):
        x, y = batch(rank, step)
        return x, y * (np.nan if (rank, step) == (1, 2) else 1)

    def train(optimizer, data, is_watching):
        seen = []
        watch = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(logs))
        model = make_model()
        model.compile(optimizer, "mse", metrics=[metrics.RootMeanSquaredError()])
        stock = [callbacks.TerminateOnNaN(), watch]
        fit(model, None, data, epochs=2, callbacks=stock * is_watching)
        return int(ops.convert_to_numpy(optimizer.iterations)), [[*one.values()] for one in seen]

    steps, seen = train(sgd(), lambda step: combined(step, poisoned), True)
    rank = hvd.rank()
    found = train(hvd.DistributedOptimizer(sgd()), lambda step: poisoned(rank, step), rank == 0)
    assert found[0] == steps == 3
    assert_close(found[1], seen if rank == 0 else [])


@first_on("torch")
def test_callbacks_and_validation_on_the_first_rank_only():
    def train(optimizer, data, is_first, first=()):
        def evaluate(*_):
            scores.append(model.evaluate(*whole, verbose=0))

        model, scores = classifier(optimizer), []
        stock = [
            callbacks.EarlyStopping(patience=2, restore_best_weights=True),
            callbacks.LambdaCallback(on_epoch_end=evaluate),
        ]
        options = {"validation_data": whole if is_first else None, "epochs": 9}
        fit(model, None, data, range(2), callbacks=[*first, *stock * is_first], **options)
        return model, scores

    rank, whole = hvd.rank(), combined(0, held_out)
    optimizer = hvd.DistributedOptimizer(sgd())
    first = Broadcast(0), hvd.callbacks.MetricAverageCallback()
    model, scores = train(optimizer, lambda step: labelled(rank, step), rank == 0, first)
    expected, expected_scores = train(sgd(), lambda step: combined(step, labelled), True)
    assert_logged_as(model.history.history, expected.history.history)
    assert_close(scores, expected_scores if rank == 0 else [])
    assert_same_everywhere(model.get_weights())
    assert_close(model.get_weights()[-2:], expected.get_weights()[-2:])


@first_on("torch")
def test_one_rank_backs_up_and_all_resume():
    def interrupt(epoch, _):
        if epoch == 1:
            raise InterruptedError

    def train(seed, folder, *others):
        optimizer = hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2))
        stock = callbacks.BackupAndRestore(folder / "backup"), Broadcast(1), *others
        return fit(make_model(seed), optimizer, own, range(3), epochs=4, callbacks=stock)

    expected = fit(make_model(), sgd(gradient_accumulation_steps=2), combined, range(3), epochs=4)
    with shared_folder() as folder, no_warnings():
        with pytest.raises(InterruptedError):  # within an accumulation
            train(0, folder, callbacks.LambdaCallback(on_epoch_begin=interrupt))
        model = train(7, folder)
        assert not (folder / "backup").exists()
    assert model.history.epoch == [1, 2, 3]
    assert_trained_as(state_of(model), state_of(expected))


@first_on("torch")
def test_each_destination_has_one_writer():
    class Board(callbacks.TensorBoard):
        """The stock one needs the tensorboard package. It writes as early as set_model()."""

        def set_model(self, model):
            boards.append(self.log_dir)

        def on_epoch_end(self, *_, **__):
            pass

        on_train_begin = on_train_batch_end = on_train_end = on_epoch_end

    rank, boards = hvd.rank(), []
    with shared_folder() as folder:
        places = [str(folder), str(folder / "late"), str(folder / str(rank))]
        given = [Board(place) for place in places if rank > 0 or place != places[1]]
        model = fit(make_model(), hvd.DistributedOptimizer(sgd()), own, callbacks=given)
        assert boards == [*places[rank : rank + 1] * (rank < 2), places[2]]

        model.optimizer.register_local_var(model.weights[0])
        with pytest.raises(ValueError, match=r"local variables.*hvd.rank\(\) in the path"):
            fit(model, None, own, callbacks=[callbacks.ModelCheckpoint(folder / "model.keras")])


@first_on("torch")
def test_uneven_epochs_with_join_a_warm_up_and_accumulation():
    rank, last = hvd.rank(), hvd.size() - 1
    warm_up = hvd.callbacks.LearningRateWarmupCallback(0.1, 4)
    optimizer = hvd.DistributedOptimizer(sgd())
    model = fit(make_model(), optimizer, own, range(rank + 2), epochs=2, callbacks=[warm_up])
    hvd.join()
    assert_close([model.history.history["lr"][-1]], [0.1 * (1 + last / 2) / hvd.size()])
    assert_same_everywhere(state_of(model))

    fit(model, None, own, range(2), epochs=3 if rank == last else 1)
    assert hvd.join() == last

    optimizer = hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2)
    with pytest.raises(ERROR, match=r"a gradient accumulation of 2.*steps_per_epoch"):
        fit(make_model(), optimizer, own, range(4 if rank else 3))


@first_on("torch")
def test_a_process_set_fits_and_evaluates_without_the_other_ranks():
    with all_but_the_first() as others:
        if others.included():
            model = fit(make_model(), hvd.DistributedOptimizer(sgd(), process_set=others), own)
            score = model.evaluate(*own(9), verbose=0)
    if hvd.rank() > 0:
        expected = fit(make_model(), sgd(), lambda step: [part[4:] for part in combined(step)])
        scores = [one.evaluate(*own(9), verbose=0) for one in (model, expected)]
        assert_close(scores[:1], scores[1:])
        assert_close([score], [expected.evaluate(*[part[4:] for part in combined(9)], verbose=0)])


@first_on("torch")
def test_what_layers_and_steps_keep_for_themselves():
    class Memory(layers.Layer):
        def build(self, shape):
            self.last = self.add_weight((), "zeros", trainable=False)

        def call(self, x, training=False):
            if training:
                self.last.assign(ops.mean(self.given))
            return x

    class Largest(metrics.Metric):
        def __init__(self):
            super().__init__(name="largest")
            self.value = self.add_variable((), "zeros", aggregation="none")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(ops.max(y_true))

        def result(self):
            return self.value.value

    class Logging(keras.Sequential):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            results = super().compute_metrics(x, y, y_pred, sample_weight)
            return {"nested": results, "rank": ops.convert_to_tensor(float(rank))}

    rank, ranks, memory = hvd.rank(), np.arange(hvd.size()), Memory()
    memory.given = np.float32(rank + 5)
    model = Logging([keras.Input([3]), layers.Dense(2), memory])
    model.compile(hvd.DistributedOptimizer(sgd()), "mse", metrics=[Largest(), metrics.R2Score()])
    x, y = batch(rank, 0, rank + 2)
    all_x, all_y = combined(0, lambda rank, step: batch(rank, step, rank + 2))
    model.set_weights(hvd.broadcast_object(model.get_weights()))
    score = metrics.R2Score()(all_y, model(all_x))
    history = model.fit(x, y, verbose=0).history
    largest = [batch(one, 0, one + 2)[1].max() for one in ranks]
    means = np.average([ranks, largest], 1, ranks + 2)
    found = [history[key][0] for key in ("r2_score", "rank", "largest")]
    assert_trained_as(found, [ops.convert_to_numpy(score), *means])
    assert ops.convert_to_numpy(memory.last) == 5
    model.train_on_batch(x, y)
    assert ops.convert_to_numpy(memory.last) == 5


@first_on("torch")
def test_a_reloaded_model_trains_as_before_or_raises():
    def make(norm, optimizer):
        model = make_model(middle=[norm, layers.BatchNormalization(trainable=False)])
        model.compile(optimizer, losses.MeanSquaredError())
        return model

    optimizer = hvd.DistributedOptimizer(sgd(0.01), op=hvd.Sum, backward_passes_per_step=2)
    model = make(hvd.SyncBatchNormalization(), optimizer)
    stock = sgd(0.02 * hvd.size(), gradient_accumulation_steps=2)
    expected = fit(make(layers.BatchNormalization(), stock), None, combined).get_weights()
    with own_folder() as folder:
        model.save(path := folder / "model.keras")
        with pytest.raises(ValueError, match=r"with an ordinary one.*hvd.load_model"):
            fit(keras.models.load_model(path), None, own)
        assert_trained_as(fit(hvd.load_model(path), None, own).get_weights(), expected, 1e-4)

        model.save(folder / "model.h5", include_optimizer=False)
        legacy = hvd.load_model(folder / "model.h5")
        assert [*map(type, legacy.layers)] == [*map(type, model.layers)]

        unpickled = pickle.loads(pickle.dumps(model))
        with pytest.raises(ValueError, match="with an ordinary one"):
            unpickled.train_on_batch(*own(0))
        hvd.DistributedOptimizer(unpickled.optimizer, op=hvd.Sum, backward_passes_per_step=2)
        assert_trained_as(fit(unpickled, None, own).get_weights(), expected, 1e-4)

        optimizer.register_local_var(model.weights[0])
        model.save(folder / "model.keras")
        with pytest.raises(ValueError, match="process set or local variables"):
            fit(hvd.load_model(folder / "model.keras"), None, own)


def test_what_only_one_back_end_has():
    def stateless_step(weight):
        def step(state, weights):
            return optimizer.stateless_apply(state, [ops.ones(()) * hvd.rank()], weights)[0]

        optimizer = hvd.DistributedOptimizer(sgd(1.0))
        optimizer.build([keras.Variable(0.0, name="odd")])
        return float(jax.jit(step)([one.value for one in optimizer.variables], [weight])[0])

    if BACKEND == "tensorflow":
        norms = layers.BatchNormalization(synchronized=True), layers.BatchNormalization()
        model = fit(make_model(middle=norms[:1]), hvd.DistributedOptimizer(sgd()), own, range(1))
        expected = make_model(middle=norms[1:])
        expected(combined(0)[0], training=True)
        assert_close(norms[0].get_weights()[2:], norms[1].get_weights()[2:])
        assert_same_everywhere(model.get_weights())
    if BACKEND == "jax":
        jax = __import__("jax")
        assert stateless_step(3.0) == 3 - (hvd.size() - 1) / 2
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"different weights \('odd'"):
            stateless_step(float(hvd.rank()))
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # which is raised once more
            hvd.barrier()
