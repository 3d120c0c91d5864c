"""Small models for the tests of roundel.keras. Only ranks may import this."""

import contextlib
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

import roundel.keras as hvd
from support.frameworks import batch

BACKEND = keras.backend.backend()
ERROR = hvd.HorovodInternalError
if BACKEND == "tensorflow":
    ERROR = __import__("tensorflow").errors.FailedPreconditionError
Broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback


def make_model(seed=0, middle=(), is_built=True):
    def dense(units, activation=None):
        return layers.Dense(units, activation, kernel_initializer=keras.initializers.HeNormal(seed))

    return keras.Sequential([*[keras.Input([3])] * is_built, dense(5, "tanh"), *middle, dense(2)])


def sgd(rate=0.1, **options):
    return keras.optimizers.SGD(rate, momentum=0.9, **options)


def own(step):
    return batch(hvd.rank(), step)


def fit(model, optimizer, data, steps=range(4), **options):
    """`data` gives the batch of each step."""
    if optimizer is not None:
        model.compile(optimizer, "mse")
    batches = [data(step) for step in steps]
    x, y = map(np.concatenate, zip(*batches, strict=True))
    model.fit(x, y, len(batches[0][0]), shuffle=False, verbose=0, **options)
    return model


def state_of(model):
    variables = *model.weights, *model.optimizer.variables
    return [keras.ops.convert_to_numpy(variable) for variable in variables]


@contextlib.contextmanager
def own_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def shared_folder():
    with own_folder() as folder:
        yield hvd.broadcast_object(folder)
        hvd.barrier()
