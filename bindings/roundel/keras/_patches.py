"""Wraps the methods of Keras in which ranks must agree, but which never call the optimizer.

Each is wrapped once for the process, and acts as before unless the optimizer is distributed.
The exception is SeedGenerator, for which see roundel/_seed_generators.py.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import keras

from roundel import _seed_generators
from roundel._compat.keras import FINAL_LOGS, MOMENTS, RESOLVE_AUTO_JIT, h5_configs
from roundel.keras import _saving, _trainer
from roundel.keras._backends import BACKEND
from roundel.keras._peers import peers_of
from roundel.keras._replica import Replica, replica_of
from roundel.keras._sync_batch_norm import SyncBatchNormalization, moments_of_stock_layer


def _shared_replica(optimizer: Any) -> Replica | None:
    replica = replica_of(optimizer)
    return replica if replica is not None and replica.reduction.has_peers() else None


def _agree_on_overflow(scaler: Any, is_finite: Any) -> Any:
    """Make all ranks skip a step if one overflows, or the others would wait for that one."""
    parts = getattr(scaler.inner_optimizer, "optimizers", ())  # of a MultiOptimizer
    replica = next(filter(None, map(_shared_replica, (scaler, *parts))), None)
    return is_finite if replica is None else replica.is_finite_everywhere(is_finite)


def _do_without_xla(model: Any, uses_xla: bool) -> bool:
    """Keep jit_compile="auto" from turning on XLA, which in TensorFlow cannot run a collective."""
    return uses_xla and peers_of(model) is None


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


def _surround(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a method or a function by `around(stock, ...)`."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def function(*arguments: Any, **options: Any) -> Any:
        return around(stock, *arguments, **options)

    setattr(owner, name, function)


def install() -> None:
    model, callbacks = keras.Model, keras.callbacks.CallbackList
    _seed_generators.install()
    _follow(keras.optimizers.LossScaleOptimizer, "check_finite", _agree_on_overflow)
    _surround(model, "fit", _trainer.fit)
    _surround(model, "evaluate", _trainer.evaluate)
    _surround(model, FINAL_LOGS, _trainer.final_logs)
    _surround(model, "train_on_batch", _trainer.train_on_batch)
    _surround(model, "make_train_function", _trainer.make_train_function)
    _surround(callbacks, "on_train_begin", _trainer.on_train_begin)
    _surround(callbacks, "on_epoch_begin", _trainer.on_epoch_begin)
    _surround(callbacks, "on_train_batch_end", _trainer.on_train_batch_end)
    _surround(callbacks, "on_epoch_end", _trainer.on_epoch_end)
    _surround(model, "get_compile_config", _saving.get_compile_config)
    _surround(model, "compile_from_config", _saving.compile_from_config)
    _surround(h5_configs, "model_metadata", _saving.model_metadata)
    _surround(h5_configs, "model_from_config", _saving.model_from_config)
    if keras.backend.backend() == "tensorflow":
        _follow(model, RESOLVE_AUTO_JIT, _do_without_xla)
        setattr(keras.layers.BatchNormalization, MOMENTS, moments_of_stock_layer)
    model.__deepcopy__ = keras.optimizers.Optimizer.__deepcopy__ = _deep_copy
