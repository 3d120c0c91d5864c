"""A step of JAX and Optax: alone, and with Roundel."""

from collections.abc import Callable
from typing import Any

import jax
import optax

import roundel.jax as hvd
from benchmark.frameworks.workload import LEARNING_RATE, Way, loss_of, make_batch, make_model

RATIOS = {
    "Step efficiency in JAX": ("alone", "together"),
    "Time of a jitted call on 100 tiny arrays, with an allreduce over without": (
        "tiny together",
        "tiny alone",
    ),
}


def _training(is_distributed: bool) -> Way:
    model, batch = make_model(), jax.device_put(make_batch())
    optimizer = optax.adamw(LEARNING_RATE)
    if is_distributed:
        optimizer = hvd.average_gradients(optimizer)

    def loss(weights: Any, inputs: jax.Array, targets: jax.Array) -> Any:
        return loss_of(targets, model.stateless_call(weights, [], inputs)[0])

    def step(weights: Any, state: Any, *batch: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(weights, *batch), state, weights)
        return optax.apply_updates(weights, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1))
    weights = [variable.value for variable in model.trainable_variables]
    state = optimizer.init(weights)

    def run() -> None:
        nonlocal weights, state
        weights, state = jax.block_until_ready(compiled(weights, state, *batch))

    return Way(run, (lambda: weights) if is_distributed else None)


def _tiny_calls(reduce: Callable[[Any], Any]) -> Way:
    compiled = jax.jit(lambda arrays: reduce([array + 1 for array in arrays]))
    arrays = [jax.numpy.zeros(4) for _ in range(100)]
    return Way(lambda: [jax.block_until_ready(compiled(arrays))[0] for _ in range(20)])


def ways() -> dict[str, Way]:
    return {
        "alone": _training(False),
        "together": _training(True),
        "tiny alone": _tiny_calls(list),
        "tiny together": _tiny_calls(hvd.allreduce),
    }
