"""Four decisions that Keras takes without asking the optimizer.

Each method is wrapped once, and does as before unless the optimizer is distributed.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras

from roundel.keras import _weights
from roundel.keras._backends import BACKEND
from roundel.keras._replica import Replica, replica_of


def _shared_replica(optimizer: Any) -> Replica | None:
    replica = replica_of(optimizer)
    return replica if replica is not None and replica.reduction.has_peers() else None


def _agree_on_overflow(scaler: Any, is_finite: Any) -> Any:
    """A rank that skipped the step alone would leave the others waiting."""
    replica = _shared_replica(scaler)
    return is_finite if replica is None else replica.is_finite_everywhere(is_finite)


def _do_without_xla(model: Any, uses_xla: bool) -> bool:
    """With a GPU, jit_compile="auto" turns on XLA, which in TensorFlow cannot carry a reduction."""
    return uses_xla and _shared_replica(model.optimizer) is None


def _forget_older_trace(model: Any, result: Any) -> Any:
    """The model may have trained before its optimizer was wrapped."""
    replica = _shared_replica(getattr(model, "optimizer", None))
    if replica is None or replica.is_in_train_function:
        return result
    replica.is_in_train_function = True
    return model.make_train_function(force=True)


def _begin_fit(callbacks: Any, _: None) -> None:
    """After the program's callbacks, one of which may broadcast from any rank."""
    model = callbacks.model
    replica = _shared_replica(getattr(model, "optimizer", None))
    if replica is None:
        return
    if _weights.is_built_everywhere(model, replica.reduction.options.process_set):
        replica.make_equal(model.trainable_variables, model.optimizer, model.non_trainable_weights)


def _follow(owner: type, name: str, then: Callable[[Any, Any], Any]) -> None:
    stock = getattr(owner, name)
    follow = BACKEND.as_written(then)

    @functools.wraps(stock)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return follow(self, stock(self, *arguments, **options))

    setattr(owner, name, method)


@functools.cache
def install() -> None:
    _follow(keras.optimizers.LossScaleOptimizer, "check_finite", _agree_on_overflow)
    _follow(keras.Model, "make_train_function", _forget_older_trace)
    _follow(keras.callbacks.CallbackList, "on_train_begin", _begin_fit)
    if keras.backend.backend() == "tensorflow":
        _follow(keras.Model, "_resolve_auto_jit_compile", _do_without_xla)
