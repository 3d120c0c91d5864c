"""JAX and Optax, on the UCI digits of E. Alpaydin and C. Kaynak.

roundel run python examples/jax_digits.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import roundel.jax as hvd

BATCH = 48  # for all ranks together
TRAINING = 1440  # the other digits are for the test

Layers = list[dict[str, jax.Array]]


def digits() -> tuple[Any, Any]:
    pixels, labels = load_digits(return_X_y=True)
    return pixels.astype("float32") / 16, labels


def make_layers(key: jax.Array) -> Layers:
    draw = jax.nn.initializers.he_normal()
    sizes = zip(jax.random.split(key), (64, 10), strict=True)
    return [{"kernel": draw(own, (64, size)), "bias": jnp.zeros(size)} for own, size in sizes]


def predict(layers: Layers, images: jax.Array) -> jax.Array:
    hidden, last = layers
    return jax.nn.relu(images @ hidden["kernel"] + hidden["bias"]) @ last["kernel"] + last["bias"]


def loss(layers: Layers, images: jax.Array, labels: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(predict(layers, images), labels)
    return jnp.mean(losses)


def train(epochs: int) -> Layers:
    optimizer = hvd.average_gradients(optax.adam(0.01))

    @jax.jit
    def step(layers: Layers, state: Any, *batch: jax.Array) -> tuple[Layers, Any]:
        updates, state = optimizer.update(jax.grad(loss)(layers, *batch), state)
        return optax.apply_updates(layers, updates), state

    layers = hvd.broadcast(make_layers(jax.random.key(0)), root_rank=0)
    state = optimizer.init(layers)
    images, labels = digits()
    # Every rank draws the same order, and takes its part of each batch.
    shuffler = np.random.default_rng(0)
    for _ in range(epochs):
        for batch in shuffler.permutation(TRAINING).reshape(-1, BATCH):
            own = batch[hvd.rank() :: hvd.size()]
            layers, state = step(layers, state, images[own], labels[own])
    return layers


def accuracy(layers: Layers) -> float:
    images, labels = (part[TRAINING + hvd.rank() :: hvd.size()] for part in digits())
    return float(hvd.allgather(predict(layers, images).argmax(1) == labels).mean())


if __name__ == "__main__":
    hvd.init()
    score = accuracy(train(epochs=5))
    if hvd.rank() == 0:
        print(f"test accuracy: {score:.1%}")
