"""Wraps the methods of Keras in which ranks must agree, but which never call the optimizer.

Each is wrapped once for the process, and acts as before unless the optimizer is distributed.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import keras

from roundel._compat.keras import RESOLVE_AUTO_JIT
from roundel.keras import _weights
from roundel.keras._backends import BACKEND
from roundel.keras._replica import Replica, replica_of
from roundel.keras._sync_batch_norm import SyncBatchNormalization


def _shared_replica(optimizer: Any) -> Replica | None:
    replica = replica_of(optimizer)
    return replica if replica is not None and replica.reduction.has_peers() else None


def _replica_in(model: Any) -> Replica | None:
    return _shared_replica(getattr(model, "optimizer", None))


def _agree_on_overflow(scaler: Any, is_finite: Any) -> Any:
    """Make all ranks skip a step if one overflows, or the others would wait for that one."""
    parts = getattr(scaler.inner_optimizer, "optimizers", ())  # of a MultiOptimizer
    replica = next(filter(None, map(_shared_replica, (scaler, *parts))), None)
    return is_finite if replica is None else replica.is_finite_everywhere(is_finite)


def _do_without_xla(model: Any, uses_xla: bool) -> bool:
    """Keep jit_compile="auto" from turning on XLA, which in TensorFlow cannot run a collective."""
    return uses_xla and _replica_in(model) is None


def _forget_older_trace(model: Any, result: Any) -> Any:
    """Trace the training step again, since the model may have trained before it was distributed."""
    replica = _replica_in(model)
    if replica is None or model in replica.retraced_models:
        return result
    replica.retraced_models.add(model)
    replica.agreement.belongs_to(model)
    return model.make_train_function(force=True)


def _begin_fit(callbacks: Any, _: None) -> None:
    """Synchronise the weights, after the program's callbacks have had their chance to broadcast."""
    model = callbacks.model
    replica = _replica_in(model)
    if replica and _weights.is_built_everywhere(model, replica.reduction.options.process_set):
        replica.agreement.belongs_to(model)
        replica.agreement.sync_weights()


def _begin_epoch(callbacks: Any, _: None) -> None:
    if replica := _replica_in(callbacks.model):
        replica.agreement.check_rates()


def _end_lone_batch(model: Any, logs: Any) -> Any:
    """Synchronise the weights after train_on_batch(), since on JAX the step sees only tracers."""
    replica = _replica_in(model)
    if replica and not replica.agreement.is_synced:
        replica.agreement.sync_weights()
    return logs


def _deep_copy(original: Any, memo: dict[int, Any]) -> Any:
    """Copy a model or an optimizer, and keep it distributed.

    Keras copies by saving and loading, which alone would give a stock optimizer and stock layers.
    """
    with keras.saving.custom_object_scope({"BatchNormalization": SyncBatchNormalization}):
        clone = copy._reconstruct(original, memo, *original.__reduce_ex__(4))  # type: ignore[attr-defined]
    if replica := replica_of(getattr(original, "optimizer", original)):
        weights = zip(getattr(original, "weights", ()), getattr(clone, "weights", ()), strict=True)
        replica.hook_copy(getattr(clone, "optimizer", clone), weights)
    return clone


def _follow(owner: type, name: str, then: Callable[[Any, Any], Any]) -> None:
    """Wrap a method so that its result goes through `then(self, result)`."""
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
    _follow(keras.Model, "train_on_batch", _end_lone_batch)
    _follow(keras.callbacks.CallbackList, "on_train_begin", _begin_fit)
    _follow(keras.callbacks.CallbackList, "on_epoch_begin", _begin_epoch)
    if keras.backend.backend() == "tensorflow":
        _follow(keras.Model, RESOLVE_AUTO_JIT, _do_without_xla)
    keras.Model.__deepcopy__ = keras.optimizers.Optimizer.__deepcopy__ = _deep_copy
