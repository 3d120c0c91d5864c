"""What fit(), evaluate() and train_on_batch() do for a model with a distributed optimizer.

Each function here goes around a method of Keras, which it gets as `stock`. See _patches.py.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from roundel._compat.keras import IS_VALIDATION
from roundel.keras import _layer_state, _logs, _losses, _saving, _weights
from roundel.keras._backends import BACKEND
from roundel.keras._fit import Fit
from roundel.keras._peers import Peers, peers_of
from roundel.keras._replica import replica_of
from roundel.keras._step import TrainFunction, replacing, setting

Method = Callable[..., Any]

# The current fit(), whether train_on_batch() is running, and what combines the ranks' final logs.
_fit: contextvars.ContextVar[Fit | None] = contextvars.ContextVar("fit", default=None)
_is_lone_batch = contextvars.ContextVar("is_lone_batch", default=False)
_finish: contextvars.ContextVar[Method | None] = contextvars.ContextVar("finish", default=None)


def fit(stock: Method, model: Any, *arguments: Any, **options: Any) -> Any:
    _saving.before_training(model)
    peers = peers_of(model)
    if peers is None:
        with setting(_fit, None), setting(_finish, None):
            return stock(model, *arguments, **options)
    call = inspect.signature(stock).bind(model, *arguments, **options)
    given = call.arguments.get("callbacks") or []
    with contextlib.ExitStack() as stack:
        if isinstance(given, keras.callbacks.CallbackList):
            run = Fit(peers, given.callbacks)
            stack.enter_context(replacing(given, "callbacks", run.callbacks))
        else:
            run = Fit(peers, keras.tree.flatten(given))
            call.arguments["callbacks"] = run.callbacks
        with setting(_fit, run), setting(_finish, run.end_steps):
            history = stock(*call.args, **call.kwargs)
    run.end()
    return history


def evaluate(stock: Method, model: Any, *arguments: Any, **options: Any) -> Any:
    run = _fit.get()
    finish: Method | None = None
    if run and options.get(IS_VALIDATION):
        finish = run.end_validation
    elif peers := peers_of(model):
        finish = functools.partial(_logs.of_evaluation, peers)
    with setting(_finish, finish):
        return stock(model, *arguments, **options)


def final_logs(stock: Method, model: Any, logs: Any) -> Any:
    finish, logs = _finish.get(), stock(model, logs)
    return finish(logs) if finish else logs


def train_on_batch(stock: Method, model: Any, *arguments: Any, **options: Any) -> Any:
    _saving.before_training(model)
    peers = peers_of(model)
    if peers is None:
        return stock(model, *arguments, **options)
    # A rank that is evaluating alone sees that the others wait here, but not in a compiled step.
    peers.gather(None, "train_on_batch")
    with setting(_is_lone_batch, True):
        logs = stock(model, *arguments, **options)
    _layer_state.equalise(peers, _logs.samples_seen(model))
    return logs


def make_train_function(stock: Method, model: Any, force: bool = False) -> Any:
    peers = peers_of(model)
    if peers is None:
        return stock(model, force)
    name = peers.replicas[0].name()
    # The model may have been traced before it was distributed, or with other options.
    if force or getattr(model.train_function, "name", None) != name:
        _losses.distribute(model)
        # TensorFlow's seed can be set only within the step's trace, and PyTorch's at any time.
        with replacing(model, "train_step", _with_own_noise(model.train_step)):
            stock(model, force=True)
        function = _with_own_noise(model.train_function)
        model.train_function = TrainFunction(function, name, peers.process_set)
    if replica := replica_of(model.optimizer):
        replica.agreement.belongs_to(model)
        # By now JAX has built the model, and its step will see only tracers.
        if _is_lone_batch.get() and not replica.agreement.is_synced:
            _sync_weights(peers)
    return model.train_function


def _with_own_noise(function: Method) -> Method:
    def step(*arguments: Any) -> Any:
        BACKEND.separate_noise()
        return function(*arguments)

    return step


def _sync_weights(peers: Peers) -> None:
    """Make the ranks' weights equal. If the model is not built yet, its first step does so."""
    if not _weights.is_built_everywhere(peers.model, peers.process_set):
        return
    compiled = replica_of(peers.model.optimizer)
    for replica in peers.replicas:
        if replica is compiled:
            replica.agreement.belongs_to(peers.model)
        # Only compile()'s optimizer knows its variables before it is built.
        if all(peers.gather(replica is compiled or replica.optimizer.built, "fit.built").values()):
            replica.agreement.sync_weights()


# The methods of CallbackList, which a loop of the program's own may call too.


def _fit_of(callbacks: Any) -> Fit | None:
    run = _fit.get()
    return run if run and run.callback_list is callbacks else None


def on_train_begin(stock: Method, callbacks: Any, logs: Any = None) -> None:
    """Synchronise the weights, after the program's callbacks have had their chance to broadcast."""
    run = _fit.get()
    if run and run.callback_list is None:
        run.before_training(callbacks)
    stock(callbacks, logs)
    if run := _fit_of(callbacks):
        run.resume()
    if peers := peers_of(getattr(callbacks, "model", None)):
        _sync_weights(peers)


def on_epoch_begin(stock: Method, callbacks: Any, epoch: int, logs: Any = None) -> None:
    stock(callbacks, epoch, logs)
    if run := _fit_of(callbacks):
        run.begin_epoch()
    if peers := peers_of(getattr(callbacks, "model", None)):
        for replica in peers.replicas:
            replica.agreement.check_rates()


def on_train_batch_end(stock: Method, callbacks: Any, batch: int, logs: Any = None) -> None:
    run = _fit_of(callbacks)
    stock(callbacks, batch, run.logs_of_batch(batch, logs) if run else logs)
    if run:
        run.end_batch()


def on_epoch_end(stock: Method, callbacks: Any, epoch: int, logs: Any = None) -> None:
    run = _fit_of(callbacks)
    stock(callbacks, epoch, run.logs_of_epoch(logs) if run else logs)
    if run:
        run.agree_on_stopping()
