"""The transformer of worker.py, in the layers of Keras, which every framework here can run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

import roundel.keras as hvd

TOKENS, WIDTH, HEADS = 64, 512, 8
LEARNING_RATE = 1e-5


@dataclass(frozen=True)
class Way:
    """One way to do some work."""

    run: Callable[[], object]  # returns when it is done
    weights: Callable[[], list[Any]] | None = None  # if they must be the same on all ranks


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    inputs = hidden = keras.Input([TOKENS, WIDTH])
    for _ in range(4):
        attended = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(hidden, hidden)
        hidden = layers.LayerNormalization()(hidden + attended)
        fed = layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(hidden))
        hidden = layers.LayerNormalization()(hidden + fed)
    return keras.Model(inputs, hidden)


def make_batch() -> tuple[Any, Any]:
    random = np.random.default_rng(hvd.rank())
    inputs = random.normal(size=(2, TOKENS, WIDTH)).astype("float32")
    return inputs, random.integers(10, size=(2, TOKENS))


def loss_of(targets: Any, logits: Any) -> Any:
    return keras.ops.mean(keras.ops.sparse_categorical_crossentropy(targets, logits, True))


def with_keras(is_distributed: bool) -> Way:
    model, batch = make_model(), make_batch()
    optimizer = keras.optimizers.AdamW(LEARNING_RATE)
    model.compile(hvd.DistributedOptimizer(optimizer) if is_distributed else optimizer, loss_of)
    return Way(lambda: model.train_on_batch(*batch), model.get_weights if is_distributed else None)
