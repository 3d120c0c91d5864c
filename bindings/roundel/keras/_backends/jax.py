"""The Backend for Keras on JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import roundel.jax as binding
from roundel import _core
from roundel._basics import Max
from roundel._compiled import Call
from roundel._process_sets import ProcessSet
from roundel._reduction import Reduction, Tensors, label_of
from roundel.jax._job import in_order
from roundel.jax._primitive import run
from roundel.keras._backends import F

__all__ = ["binding", "in_order"]


class _Jax(Tensors):
    """The Tensors of JAX, on which Keras's step is always traced."""

    def is_tracing(self) -> bool:
        return True

    def placeholder(self) -> Any:
        return jnp.zeros(0)

    def densify(self, gradient: Any) -> Any:
        return gradient.todense() if hasattr(gradient, "todense") else jnp.asarray(gradient)

    def allreduce(self, tensors: list[Any], call: Call) -> list[Any]:
        return run(call, [self.densify(tensor) for tensor in tensors])


TENSORS = _Jax()
reduce = Reduction.reduce


def as_written(function: F) -> F:
    return function


def outside_trace(action: Callable[[], None], variables: list[Any]) -> None:
    if not any(isinstance(variable.value, jax.core.Tracer) for variable in variables):
        action()


def check_traced(variables: list[Any], name: str, process_set: ProcessSet) -> None:
    def refuse(differs: Any) -> None:
        raise _core.CollectiveError(
            f"the ranks have different weights ('{labels[int(differs.argmax())]}' is the first "
            "that differs), and a step under jit cannot replace them. Before the first step, write "
            "state = roundel.jax.broadcast(state, 0)"
        )

    traced = [one for one in variables if isinstance(one.value, jax.core.Tracer) and all(one.shape)]
    if not traced:
        return
    labels = [*map(label_of, traced)]
    # One element of each variable is enough to tell apart two seeds, or two checkpoints.
    firsts = jnp.stack([one.value.ravel()[0].astype("float32") for one in traced])
    bits = jax.lax.stop_gradient(firsts).view("uint32")
    highest, inverted = allreduce(jnp.stack([bits, ~bits]), Max, name, process_set)
    differs = highest != ~inverted
    jax.lax.cond(differs.any(), lambda: jax.debug.callback(refuse, differs), lambda: None)


def separate_noise() -> None:
    """JAX has no global random numbers."""


def allreduce(tensor: Any, op: int, name: str, process_set: ProcessSet) -> Any:
    return binding.allreduce(tensor, op=op, name=name, process_set=process_set)
