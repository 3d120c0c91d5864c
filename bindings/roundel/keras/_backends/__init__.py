"""What differs between the back ends of Keras."""

import importlib
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import keras

from roundel._process_sets import ProcessSet
from roundel._reduction import Reduction, Tensors

F = TypeVar("F", bound=Callable[..., Any])


class Backend(Protocol):
    """What Roundel needs of a back end of Keras. Each module in this package implements it."""

    TENSORS: Tensors
    binding: Any  # the framework's own module of Roundel

    def as_written(self, function: F) -> F:
        """Keeps a compiler that rewrites Python out of the function."""

    def in_order(self, function: F) -> F:
        """Makes the function first wait for the collectives that the framework has yet to run."""

    def outside_trace(self, action: Callable[[], None], variables: list[Any]) -> None:
        """Runs `action` on the variables' present values, if they have any."""

    def check_traced(self, variables: list[Any], name: str, process_set: ProcessSet) -> None:
        """Makes the step fail if the variables differ between ranks, and are only tracers."""

    def separate_noise(self) -> None:
        """Gives this rank its own stream of the framework's global random numbers."""

    def allreduce(self, tensor: Any, op: int, name: str, process_set: ProcessSet) -> Any:
        """An allreduce that the framework can differentiate."""

    def reduce(
        self, reduction: Reduction, gradients: list[Any], variables: list[Any], name: str
    ) -> list[Any]: ...


_name = keras.backend.backend()
if _name not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        f"Keras cannot train on its {_name} back end; set KERAS_BACKEND to tensorflow, jax or torch"
    )
BACKEND: Backend = importlib.import_module(f"{__name__}.{_name}")
