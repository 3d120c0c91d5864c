"""Plain JAX, with no Keras or PyTorch: each collective, and training against one process."""

import importlib.metadata
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import roundel.jax as hvd
from gpu_check.programs.job import IS_REHEARSAL, check_path

BATCH, STEPS = 4, 5

jax.config.update("jax_enable_x64", True)
hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
if not IS_REHEARSAL:
    packages = (one.name.replace("_", "-") for one in importlib.metadata.distributions())
    if not any(name.startswith("jax-cuda") for name in packages):
        sys.exit("this JAX has no CUDA plugin")
    jax.devices("gpu")  # it raises with the cause if the plugin has not started


def check_collectives() -> None:
    @jax.jit
    def together(own: jax.Array) -> tuple[jax.Array, ...]:
        return hvd.allreduce(own, op=hvd.Sum), hvd.allgather(own), hvd.broadcast(own, SIZE - 1)

    for dtype in jnp.float32, jnp.bfloat16, jnp.int32:
        total, gathered, last = together(jnp.full(300, RANK + 1, dtype))
        assert (total == SIZE * (SIZE + 1) // 2).all()
        assert (gathered == np.repeat(np.arange(SIZE) + 1, 300)).all()
        assert (last == SIZE).all()


def train(inputs: Any, targets: Any, reduce: Any) -> Any:
    def loss(weights: Any, batch: jax.Array, wanted: jax.Array) -> jax.Array:
        return jnp.square(jnp.tanh(batch @ weights[0]) @ weights[1] - wanted).mean()

    @jax.jit
    def step(weights: Any, batch: jax.Array, wanted: jax.Array) -> Any:
        gradients = reduce(jax.grad(loss)(weights, batch, wanted))
        return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients)

    weights = list(np.random.default_rng(0).normal(size=(2, 8, 8)))
    for batch, wanted in zip(inputs, targets, strict=True):
        weights = step(weights, batch, wanted)
    return np.array(weights)


def check_training() -> None:
    inputs, targets = np.random.default_rng(1).normal(size=(2, STEPS, SIZE * BATCH, 8))
    together = train(inputs[:, RANK::SIZE], targets[:, RANK::SIZE], hvd.allreduce)
    np.testing.assert_allclose(together, train(inputs, targets, lambda own: own), atol=1e-10)
    assert len(set(hvd.allgather_object(together.tobytes()))) == 1, "the ranks' weights differ"


check_collectives()
check_training()
check_path(is_simulated=False)
