"""Keras callbacks for distributed training, with Horovod's names."""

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
    """Gives every rank the weights and the optimizer state of one rank when training starts.

    They are sent once, before the first batch. If the model is built only by that batch, they are
    sent after it.

    ```python
    model.fit(x, y, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    ```

    Args:
        root_rank: The rank whose values are sent.
        device: Ignored. It is accepted for compatibility with Horovod.
        local_variables: Variables that keep their own values on each rank.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local_variables = list(local_variables or ())

    def register_local_var(self, var: Any) -> None:
        """Leave a variable out of the broadcast.

        Args:
            var: A variable that keeps its own value on each rank.
        """
        self._local_variables.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        """Broadcast now, if the model is built on every rank."""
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
        """Broadcast, if that had to wait for the first batch to build the model."""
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
    """Replaces each logged value by its mean over the ranks, at the end of each epoch.

    With a distributed optimizer, the model's own metrics cover all ranks already. Use this for
    values that other callbacks log, and put it after those in the list.

    Args:
        device: Ignored. It is accepted for compatibility with Horovod.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Average the logs in place."""
        logs = {} if logs is None else logs
        logs |= _logs.mean_of(logs, 1, "MetricAverageCallback", ranks_that_train(self.model))


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A `ModelCheckpoint` that keeps only the best model. Set its `filepath` before `fit()`.

    Args:
        monitor: The name of the logged value that decides which model is best.
        verbose: Prints a line about each save, unless it is 0.
        save_weights_only: Saves the weights alone, and not the whole model.
        mode: Whether the best value is the `"min"` or the `"max"`. With `"auto"`, Keras decides.
        save_freq: How often to check: `"epoch"`, or a number of batches.
    """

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
        """Check that `filepath` has been set."""
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has no file; set its filepath before fit()")
        self.filepath = str(self.filepath)
        super().on_train_begin(logs)
