"""The private names of Keras, from 3.11 on."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import keras

T = TypeVar("T")

# The method by which a Model decides what jit_compile="auto" means.
RESOLVE_AUTO_JIT = "_resolve_auto_jit_compile"

# Optimizers

variables_of: Callable[[Any], list[Any]] = attrgetter("_trainable_variables")
# The count of calls of apply(). With accumulation, the public `iterations` counts updates.
passes_of: Callable[[Any], Any] = attrgetter("_iterations")


def accumulators_of(optimizer: Any, variables: list[Any]) -> list[Any]:
    """The variables in which the optimizer sums the gradients of `variables` between updates."""
    sums, index_of = optimizer._accumulated_gradients, optimizer._get_variable_index
    return [sums[index_of(variable)] for variable in variables]


def velocities_of(optimizer: Any) -> Sequence[Any]:
    """The momentum buffers, which SGD has under a public name and RMSprop under a private one."""
    return getattr(optimizer, "momentums", getattr(optimizer, "_momentums", ()))


# Layers

reduction_axes_of: Callable[[Any], list[int]] = attrgetter("_reduction_axes")
# (layer, inputs, mask) -> the mean and the variance of this rank's batch
local_moments: Callable[[Any, Any, Any], tuple[Any, Any]] = keras.layers.BatchNormalization._moments


def overrides_moments(cls: type[T]) -> type[T]:
    """Makes BatchNormalization take its mean and variance from the subclass's `moments()`."""
    cls._moments = vars(cls)["moments"]  # type: ignore[attr-defined]
    return cls


def is_finding_shapes() -> bool:
    """Whether Keras is calling layers on symbolic tensors, only to learn their output shapes."""
    return bool(keras.src.backend.common.symbolic_scope.in_symbolic_scope())
