"""Makes what `self.log()` is given on the ranks into the values of one process.

Each rank's entries keep the totals of its own batches. Before Lightning reads them, the ranks
exchange the entries that any of them has logged to, and all show the combined values. So ranks need
not log the same names, and nothing that reads a value afterwards has to communicate.
"""

import dataclasses
import math
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

import roundel.torch as hvd
from roundel._compat import lightning as compat
from roundel._compat.torchmetrics import forget_result
from roundel._maximum import start_max
from roundel._objects import gather_bytes
from roundel._process_sets import global_process_set
from roundel.lightning._hooks import Hooks, evaluation_loops

_NAME = "Lightning's logged values"
_ABSENT = 0.0, -1.0  # a value and its weight


def combine_logs(trainer: Trainer, hooks: Hooks) -> None:
    """Install the hooks, for one run of the Trainer."""
    training = trainer.fit_loop.epoch_loop
    logs = [
        _Log(trainer, compat.results_of(loop)) for loop in (training, *evaluation_loops(trainer))
    ]
    for log in logs:
        hooks.around((log.results, "log"), log.record)

    def current() -> _Log:
        return next(log for log in logs if log.results is compat.current_results(trainer))

    after_batch, after_epoch = compat.log_readers(trainer)
    hooks.before(after_batch, lambda: current().end_batch())
    hooks.before(after_epoch, lambda: current().end_epoch())
    # In training, callbacks read the values earlier than that.
    for optimization in training.automatic_optimization, training.manual_optimization:
        hooks.after((optimization, "run"), logs[0].combine)
    for monitor in *trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks:
        hooks.before((monitor, "on_train_epoch_end"), logs[0].combine)


class _Log:
    """The entries of one loop."""

    def __init__(self, trainer: Trainer, results: Any) -> None:
        self._trainer = trainer
        self.results = results
        self._keys: dict[str, None] = {}  # the entries known to all ranks, in one order
        self._fresh: dict[str, float] = {}  # logged to since the last exchange, with what weight
        self._samples = 0  # that this rank has had in the epoch
        self._samples_behind: dict[str, int] = {}  # the samples behind an end-of-epoch value

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def record(
        self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any
    ) -> None:
        """Stand in for `results.log()`: log on this rank, and note the entry for an exchange."""
        results, is_for_rank_0 = self.results, options["rank_zero_only"]
        is_local_metric = isinstance(value, Metric) and (is_for_rank_0 or not value.sync_on_compute)
        if is_local_metric or options["sync_dist_group"] is not None:
            log(hook, name, value, **options)
            return
        if is_for_rank_0 and hvd.rank() != 0:
            return
        log(hook, name, value, **options | {"sync_dist": True, "sync_dist_fn": _unsynchronised})
        key = compat.key_of(results, hook, name, options["add_dataloader_idx"])
        size, is_in_batch = options["batch_size"], results.batch is not None
        self._fresh[key] = float(_size_of(results.batch) if size is None else size)
        if size is None and not is_in_batch:
            self._samples_behind[key] = self._samples
        # With sync_dist=True, the program may read the combined value in the very same hook.
        is_readable = not is_in_batch or (results.training and options["on_step"])
        if options["sync_dist"] and is_readable and not is_for_rank_0:
            self._exchange(is_early=True)

    def end_batch(self) -> None:
        self._samples += 0 if self.results.batch is None else _size_of(self.results.batch)
        self.combine()

    def end_epoch(self) -> None:
        self.combine()
        self._samples = 0

    def combine(self) -> None:
        """Collective. It also answers the early exchanges that only other ranks have asked for."""
        while self._exchange(is_early=False):
            pass

    def _exchange(self, is_early: bool) -> bool:
        """Collective. Returns whether it is early on any rank."""
        # Rank 0's progress bar may be waiting for the others in a metric's compute().
        compat.compute_epoch_values(self._trainer)
        has_new_keys = any(key not in self._keys for key in self._fresh)
        flags = array("b", [is_early, has_new_keys, *(key in self._fresh for key in self._keys)])
        start_max(flags, _NAME, 0).wait()
        keys = [key for key, is_fresh in zip(self._keys, flags[2:], strict=True) if is_fresh]
        if flags[1]:
            keys += self._learn_keys()
        if keys:
            own = np.array([self._row_of(key) for key in keys], np.float64)
            blocks = gather_bytes(own.tobytes(), f"{_NAME}.rows", global_process_set)
            every = np.frombuffer(b"".join(blocks)).reshape(hvd.size(), *own.shape)
            for key, rows in zip(keys, every.swapaxes(0, 1), strict=True):
                self._show(key, rows)
        self._fresh.clear()
        return bool(flags[0])

    def _learn_keys(self) -> list[str]:
        """Collective. Gives every rank the entries that are new on any, and returns their keys."""
        results, module = self.results, self._trainer.lightning_module
        own = [key for key in self._fresh if key not in self._keys]
        described = {key: (results[key].meta, results[key].is_tensor) for key in own}
        every = hvd.allgather_object(described, f"{_NAME}.names")
        new = {key: description for one in every for key, description in one.items()}
        for key, (meta, is_tensor) in new.items():
            entry = results.pop(key, None)  # it goes last, since metrics are computed in this order
            if entry is None:
                metric: Any = None if is_tensor else module.get_submodule(meta.metric_attribute)
                entry = compat.new_entry(meta, metric)
            results[key], self._keys[key] = entry, None
        return list(new)

    def _row_of(self, key: str) -> tuple[float, ...]:
        """This rank's value and weight for the step, those for the epoch, and its element size."""
        entry = self.results[key]
        step, epoch, size = _ABSENT, _ABSENT, 4
        value = compat.step_value_of(entry)
        if key in self._fresh and isinstance(value, Tensor) and value.numel() == 1:
            step, size = (value.item(), self._fresh[key]), value.element_size()
        if entry.is_tensor and entry.meta.on_epoch and entry.update_called:
            epoch, size = (entry.value.item(), 1.0), entry.value.element_size()
            if entry.meta.is_mean_reduction:
                count = float(entry.cumulated_batch_size)
                mean = epoch[0] / count if count else math.nan
                epoch = mean, count * self._samples_behind.get(key, 1)
        return *step, *epoch, size

    def _show(self, key: str, rows: np.ndarray) -> None:
        entry = self.results[key]
        if not entry.is_tensor and key not in self._fresh:
            forget_result(entry)
            forget_result(entry.value)
        dtype = torch.float64 if rows[:, 4].max() == 8 else torch.float32
        device = self._trainer.strategy.root_device
        step, epoch = (
            None if value is None else torch.tensor(value, dtype=dtype, device=device)
            for value in (_reduced(entry.meta, *rows[:, at : at + 2].T) for at in (0, 2))
        )
        compat.show_values(entry, step, epoch)


def _reduced(meta: Any, values: np.ndarray, weights: np.ndarray) -> float | None:
    """The entry's `reduce_fx` over the ranks that have a value, if any has."""
    # A mean over no samples is NaN, and must not spoil the others'.
    counts = weights > 0 if meta.is_mean_reduction and weights.max() > 0 else weights >= 0
    values, weights = values[counts], weights[counts]
    if not len(values):
        return None
    if not meta.is_mean_reduction:
        return float(meta.reduce_fx(torch.from_numpy(values)))
    if (values == values[0]).all():  # as for a learning rate, which must not be rounded
        return float(values[0])
    return float(np.average(values, weights=weights if weights.any() else None))


def _size_of(batch: Any) -> int:
    """The length of the first array in a batch, or else 1."""

    def first_length(part: Any) -> int | None:
        if isinstance(part, Tensor | np.ndarray):
            return len(part) if part.ndim else 1
        if dataclasses.is_dataclass(part):
            part = [getattr(part, field.name) for field in dataclasses.fields(part)]
        inner = part.values() if isinstance(part, Mapping) else part
        if not isinstance(part, Mapping | list | tuple):
            return None
        return next((one for one in map(first_length, inner) if one is not None), None)

    return first_length(batch) or 1


def _unsynchronised(value: Tensor, **_options: object) -> Tensor:
    return value
