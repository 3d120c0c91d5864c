"""Horovod's callbacks, for Keras 3."""

from collections.abc import Iterable
from typing import Any

import keras

from roundel._compiled import Call
from roundel.keras import _logs, _weights
from roundel.keras._backends import BACKEND
from roundel.keras._peers import ranks_that_train
from roundel.keras._rates import LearningRateScheduleCallback, LearningRateWarmupCallback, Logs
from roundel.keras._replica import replica_of

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives every rank the weights and the optimizer's state of `root_rank`, once.

    That is before the first batch, or after it if only that builds the model. `device` is unused.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local_variables = list(local_variables or ())

    def register_local_var(self, var: Any) -> None:
        """Leave this variable as it is on each rank."""
        self._local_variables.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        process_set = ranks_that_train(self.model)
        Call.broadcast(self.root_rank, None, process_set)  # refuses a bad root
        # A model may have optimizers beside compile()'s, whose state follows at their first steps.
        for replica in filter(None, map(replica_of, vars(self.model).values())):
            replica.agreement.kept_by_callback |= set(
                map(BACKEND.TENSORS.key, self._local_variables)
            )
            replica.agreement.announced_root = self.root_rank
        if _weights.is_built_everywhere(self.model, process_set):
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()

    def _broadcast(self) -> None:
        model, name = self.model, type(self).__name__
        local = {*map(BACKEND.TENSORS.key, self._local_variables), *BACKEND.TENSORS.kept_by_tapes()}
        if replica := replica_of(model.optimizer):
            local |= replica.reduction.local_keys()
        root, process_set = self.root_rank, ranks_that_train(model)
        _weights.copy_from(root, _weights.all_but(local, model.weights), name, process_set)
        if model.optimizer is not None:
            trainable = model.trainable_variables
            _weights.copy_state_from(root, model.optimizer, trainable, local, name, process_set)
        self.broadcast_done = True


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """After each epoch, replaces each logged value by its mean over the ranks that have it.

    With a distributed optimizer the model's own metrics are those of all ranks already, so it acts
    only on what the callbacks before it have added. `device` is unused.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        logs |= _logs.mean_of(logs, 1, "MetricAverageCallback", ranks_that_train(self.model))


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """Keeps the best model only. Set its `filepath` before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        accepted = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(accepted, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has no file; set its filepath before fit()")
        self.filepath = str(self.filepath)
        super().on_train_begin(logs)
