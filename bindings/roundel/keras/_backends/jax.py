"""The Backend for Keras on JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import roundel.jax as binding
from roundel._compiled import Call
from roundel._process_sets import ProcessSet
from roundel._reduction import Reduction, Tensors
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


def allreduce(tensor: Any, op: int, name: str, process_set: ProcessSet) -> Any:
    return binding.allreduce(tensor, op=op, name=name, process_set=process_set)
