"""Callbacks that set the learning rate."""

from collections.abc import Callable
from typing import Any

import keras

from roundel import _basics
from roundel._compat.keras import velocities_of

Logs = dict[str, Any] | None
# The key in a callback's `params` for the steps in an epoch of the rank that has the most.
MOST_STEPS = "most_steps"


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Sets the learning rate to `initial_lr * multiplier(epoch)` during a range of epochs.

    ```python
    hvd.callbacks.LearningRateScheduleCallback(0.1, lambda epoch: 0.1, start_epoch=30)
    ```

    Args:
        initial_lr: The learning rate that is multiplied.
        multiplier: A function of the epoch, or a number `m` that stands for
            `m ** (epoch - start_epoch)`.
        start_epoch: The first epoch in which the rate is set, counted from 0.
        end_epoch: The first epoch in which it is no longer set, or `None` for no end.
        staircase: Sets the rate once at the start of each epoch. If it is `False`, the rate is set
            at each batch, and `multiplier` gets a fractional epoch.
        momentum_correction: Scales the velocity of SGD or RMSprop by the same factor whenever the
            rate changes.
        steps_per_epoch: The number of batches in an epoch. It is needed only if the rate changes at
            each batch and `fit()` does not know the number.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is None, but must be a learning rate")
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        """Check that the number of steps in an epoch is known, if it is needed."""
        if not self.staircase and not self._steps():
            raise ValueError(
                f"{type(self).__name__} needs the number of steps in an epoch; pass "
                "steps_per_epoch to it or to fit()"
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        """Note which epoch this is."""
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        """Set the learning rate, if it is due."""
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.multiplier(epoch + batch / self._steps()))
        elif batch == 0:
            self._set_rate(self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Log the learning rate as `lr`."""
        if logs is not None:
            logs["lr"] = self._rate()

    def _steps(self) -> int:
        # Ranks with uneven shards must still set the same rate at each step.
        return self.steps_per_epoch or self.params.get(MOST_STEPS) or self.params.get("steps") or 0

    def _rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def _set_rate(self, factor: float) -> None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        before = self._rate()
        optimizer.learning_rate = self.initial_lr * factor
        if not (self.momentum_correction and getattr(optimizer, "momentum", None) and before):
            return
        # The velocity holds past gradients times their rates. Horovod scales the momentum for one
        # batch, but a compiled step has that as a constant. Scaling the velocity is equivalent.
        ratio = self._rate() / before
        for velocity in velocities_of(optimizer):
            if velocity is not None and ratio != 1:
                velocity.assign(velocity * ratio)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate batch by batch, from `initial_lr / size()` to `initial_lr`.

    This keeps the first epochs stable when the rate has been scaled by the number of ranks.

    Args:
        initial_lr: The learning rate at the end of the warm-up.
        warmup_epochs: The length of the warm-up, in epochs.
        momentum_correction: Scales the velocity of SGD or RMSprop by the same factor whenever the
            rate changes.
        steps_per_epoch: The number of batches in an epoch. It is needed only if the rate changes at
            each batch and `fit()` does not know the number.
        verbose: Prints a line when the warm-up ends, unless it is 0.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            batches = self.model.steps_per_execution  # callbacks run for only the first of them
            done = min((epoch + batches / self._steps()) / warmup_epochs, 1)
            return (1 + done * (_basics.size() - 1)) / _basics.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Log the learning rate as `lr`, and with `verbose` announce the end of the warm-up."""
        super().on_epoch_end(epoch, logs)
        if self.verbose and self.end_epoch is not None and epoch < self.end_epoch <= epoch + 1:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")
