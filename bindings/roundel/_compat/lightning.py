"""The private names of Lightning, from 2.6 on."""

from typing import Any

import torchmetrics
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.data import _update_dataloader
from torch import Tensor
from torch.utils.data import DataLoader

# A method that is to be wrapped is given as its object and its name.


def wants_sync_batch_norm(strategy: ParallelStrategy) -> bool:
    """Whether the strategy's Trainer was given `sync_batchnorm=True`."""
    return strategy._layer_sync is not None


def run_of(trainer: Trainer) -> tuple[Any, str]:
    """What runs the loop, after Lightning has noted the signal handlers that it will put back."""
    return trainer, "_run_stage"


# Loaders


def wants_sharding(trainer: Trainer) -> bool:
    """The Trainer's `use_distributed_sampler`."""
    return trainer._accelerator_connector.use_distributed_sampler


def sampler_injection(trainer: Trainer) -> tuple[Any, str]:
    """What turns (loader, shuffle=, mode=) into the loader that a loop goes through."""
    return trainer._data_connector, "_prepare_dataloader"


def for_prediction(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    """A copy with this sampler, which drops no batch and notes the indices of each."""
    return _update_dataloader(loader, sampler, RunningStage.PREDICTING)


def noting_indices(batch_sampler: Any) -> Any:
    """A batch sampler from which a `BasePredictionWriter` learns its `batch_indices`."""
    return _IndexBatchSamplerWrapper(batch_sampler)


def seed_workers(loader: object, rank: int) -> None:
    """Apply `seed_everything(workers=True)`, if that was called."""
    _auto_add_worker_init_fn(loader, rank)


def loaders_of(loop: Any) -> list[Any]:
    """The loaders that a loop goes through."""
    return [] if loop._combined_loader is None else loop._combined_loader.flattened


def forget_loaders(loop: Any) -> None:
    """Make the loop's next `setup_data()` ask for them again."""
    loop._combined_loader = None


def show_loaders(loop: Any, shown: list[Any]) -> None:
    """Make `trainer.train_dataloader` and the like give these, while the loop keeps its own."""
    combined = loop._combined_loader
    own, combined.flattened = combined.flattened, shown
    combined._flattened = own


def pop_loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    """Take the `state_dict()` of each loader for training out of a checkpoint."""
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    states: list[Any] = fit_loop.get("state_dict", {}).pop("combined_loader", [])
    return states


# Steps of validation, testing and prediction


def step_of(loop: Any) -> tuple[Any, str]:
    """What takes (batch, batch_idx, dataloader_idx, dataloader_iter) through all of its hooks."""
    return loop, "_predict_step" if loop is loop.trainer.predict_loop else "_evaluation_step"


def sit_out_step(loop: Any, dataloader_index: int) -> None:
    """Count and log a step as `step_of(loop)` does, but call none of the program's hooks."""
    for stage in "ready", "started", "processed", "completed":
        getattr(loop.batch_progress, f"increment_{stage}")()
    if loop is loop.trainer.predict_loop:
        return
    connector = loop.trainer._logger_connector
    has_several = loop._is_sequential and loop.num_dataloaders > 1
    connector.on_batch_start(None, dataloader_index if has_several else None)
    connector.on_batch_end()
    if not loop.trainer.sanity_checking:
        loop._has_run = True
        connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[dataloader_index])
        loop._seen_batches_per_dataloader[dataloader_index] += 1


# Logged values


def results_of(loop: Any) -> Any:
    """The dict of entries into which `self.log()` goes, by its `log()`, while `loop` runs."""
    return loop._results


def current_results(trainer: Trainer) -> Any:
    return trainer._results


def log_readers(trainer: Trainer) -> tuple[tuple[Any, str], ...]:
    """What reads the entries for loggers and callbacks: after a batch, and after an epoch."""
    return (trainer._logger_connector, "on_batch_end"), (trainer._logger_connector, "on_epoch_end")


def compute_epoch_values(trainer: Trainer) -> None:
    """Between epochs, compute the entries as the first to read them would."""
    if trainer._logger_connector._first_loop_iter is None:
        current_results(trainer).metrics(on_step=False)


def key_of(results: Any, hook: str, name: str, add_dataloader_idx: bool) -> str:
    """The key of the entry that `results.log()` writes to now."""
    is_numbered = add_dataloader_idx and results.dataloader_idx is not None
    return f"{hook}.{name}.{results.dataloader_idx}" if is_numbered else f"{hook}.{name}"


def new_entry(meta: Any, metric: torchmetrics.Metric | None) -> Any:
    """An empty entry, given the `meta` of another rank's, and the Metric if it is for one."""
    entry = _ResultMetric(meta, metric is None)
    if metric is not None:
        entry.value = metric
    entry.has_reset = True
    return entry


def step_value_of(entry: Any) -> Any:
    return entry._forward_cache


def show_values(entry: Any, step: Tensor | None, epoch: Tensor | None) -> None:
    """Set what is read from an entry until it is next logged to. Its running totals stay."""
    entry.has_reset = False
    if step is not None:
        entry._forward_cache = step
    if epoch is not None:
        entry._computed = epoch


# Requeueing


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the last batch has left gradients with which no optimizer has stepped yet."""
    return trainer.fit_loop._should_accumulate()


def next_requeue_checkpoint(trainer: Trainer) -> str:
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def last_requeue_checkpoint(trainer: Trainer) -> str | None:
    return trainer._checkpoint_connector._hpc_resume_path


def resume_from(trainer: Trainer, path: str) -> None:
    """As if `fit()` had been given this `ckpt_path`. It is for the start of `Strategy.setup()`."""
    trainer._checkpoint_connector._restore_modules_and_callbacks(path)
