"""Keras against one process, which also runs the binding of its back end."""

import importlib
import sys
from typing import Any

import keras
import numpy as np

import roundel.keras as hvd
from gpu_check.programs.job import IS_REHEARSAL, check_path
from roundel import _core

BATCH = 4


def has_gpu() -> bool:
    framework = importlib.import_module(keras.backend.backend())
    if keras.backend.backend() == "tensorflow":
        return bool(framework.config.list_physical_devices("GPU"))
    if keras.backend.backend() == "jax":
        return bool(framework.default_backend() == "gpu")
    return bool(framework.cuda.is_available())


def train(optimizer: Any, norm: Any, rows: slice, batch: int) -> list[Any]:
    keras.utils.set_random_seed(0)
    inputs, targets = np.random.default_rng(0).normal(size=(2, 3 * hvd.size() * BATCH, 8))
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(8, "tanh"), norm])
    model.compile(optimizer, "mse")
    model.fit(inputs[rows], targets[rows], batch, shuffle=False, verbose=0)
    return list(model.get_weights())


hvd.init()
if not IS_REHEARSAL and not has_gpu():
    sys.exit(f"this {keras.backend.backend()} sees no GPU")
ours = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), hvd.SyncBatchNormalization()
stock = keras.optimizers.SGD(0.1), keras.layers.BatchNormalization()
together = train(*ours, slice(hvd.rank(), None, hvd.size()), BATCH)
alone = train(*stock, slice(None), hvd.size() * BATCH)
for found, expected in zip(together, alone, strict=True):
    np.testing.assert_allclose(found, expected, atol=1e-3)  # TF32 keeps 10 bits
assert len(set(hvd.allgather_object(b"".join(one.tobytes() for one in together)))) == 1
if keras.backend.backend() != "tensorflow" or _core.can_follow_all_streams():
    check_path(is_simulated=False)
