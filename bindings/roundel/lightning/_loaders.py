"""Shares a Trainer's loaders out as `prepare()` does, in place of Lightning's padding sampler."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader, IterableDataset

import roundel.torch as hvd
from roundel._compat import lightning as compat
from roundel.lightning._hooks import Hooks, evaluation_loops
from roundel.lightning._shares import (
    EvaluationShare,
    LoaderView,
    ResumableShare,
    Share,
    explaining_own_split,
)
from roundel.torch._data.loader import is_sharded, shard
from roundel.torch._data.order import first_ranks_order, has_plain_batches
from roundel.torch._data.samplers import samplers_of, shard_count

_POSITIONS = "roundel_positions"  # in a checkpoint: for each rank, the state of each loader
_STEPS = {RunningStage.TESTING: "test_step", RunningStage.PREDICTING: "predict_step"}


class Loaders:
    """The loaders of one run of a Trainer."""

    def __init__(self, trainer: Trainer, hooks: Hooks) -> None:
        self._trainer = trainer
        self._positions: list[Any] = []  # from a checkpoint, until the loaders start
        hooks.around(compat.sampler_injection(trainer), self._share_of)
        for loop in trainer.fit_loop, *evaluation_loops(trainer), trainer.predict_loop:
            hooks.after((loop, "setup_data"), functools.partial(_show_views, loop))

    def save_positions(self, checkpoint: dict[str, Any]) -> None:
        """Add every rank's loader state, where Lightning saves only rank 0's. It is collective."""
        own = compat.pop_loader_states(checkpoint)
        every = hvd.allgather_object(self._positions or own, "the positions of the loaders")
        if any(every):
            checkpoint[_POSITIONS] = every

    def load_positions(self, checkpoint: Any) -> None:
        every = checkpoint.get(_POSITIONS, [[]])
        self._positions[:] = every[hvd.rank() if len(every) == hvd.size() else 0]
        if self._positions:  # a setup() hook may have started them, to count the steps
            compat.forget_loaders(self._trainer.fit_loop)

    def _share_of(
        self, _stock: Callable[..., Any], whole: Any, shuffle: bool, mode: RunningStage
    ) -> Share:
        whole = whole.share if isinstance(whole, LoaderView) else whole
        whole = whole.whole if isinstance(whole, Share) else whole  # from an earlier run
        with explaining_own_split():
            loader = _shard(whole, mode, is_own=not compat.wants_sharding(self._trainer))
        if mode != RunningStage.TRAINING:
            step = getattr(self._trainer.lightning_module, _STEPS.get(mode, "validation_step"))
            takes_batch = "dataloader_iter" not in inspect.signature(step).parameters
            return EvaluationShare(whole, loader, can_fill_up=takes_batch)
        if hasattr(loader, "state_dict"):
            return ResumableShare(whole, loader, self._trainer, self._positions)
        return Share(whole, loader)


def _show_views(loop: Any) -> None:
    if shares := compat.loaders_of(loop):
        compat.show_loaders(loop, [LoaderView(one) for one in shares])


def _shard(loader: Any, mode: RunningStage, is_own: bool) -> Any:
    """Collective. `is_own` says that each rank has its part of the data already."""
    if is_sharded(loader):
        return loader
    if not isinstance(loader, DataLoader):
        if is_own or hvd.size() == 1:
            return loader
        loader = DataLoader(_Batches(loader), batch_size=None, collate_fn=_as_it_is)
    is_stream = isinstance(loader.dataset, IterableDataset)
    loader = copy.copy(loader)
    # The ranks read a shared stream in the same order only if their workers are seeded alike.
    compat.seed_workers(loader, 0 if is_stream and not is_own else hvd.rank())
    if mode == RunningStage.PREDICTING and not is_stream:
        return _shard_for_prediction(loader, is_own)
    split: Any = "own" if is_own else "interleaved"
    return shard(loader, mode == RunningStage.TRAINING, split, moves_batches=False)


def _shard_for_prediction(loader: DataLoader[Any], is_own: bool) -> DataLoader[Any]:
    """Every Nth sample, as with DDP, and such that Lightning can tell each batch's indices."""
    if is_own or any(shard_count(one) > 1 for one in samplers_of(loader)):
        return compat.for_prediction(loader, loader.sampler)
    batches = loader.batch_sampler
    if batches is None or has_plain_batches(batches):
        indices = getattr(batches, "sampler", loader.sampler)
        return compat.for_prediction(loader, _EveryNth(indices))
    vars(loader)["batch_sampler"] = compat.noting_indices(_EveryNth(batches))
    return loader


class _EveryNth(list[Any]):
    """This rank's part of what rank 0's sampler draws."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(list(first_ranks_order(sampler))[hvd.rank() :: hvd.size()])


class _Batches(IterableDataset[Any]):
    """A list of batches, a generator or any other loader that is not PyTorch's, as a data set."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        yield from self._batches

    def __len__(self) -> int:
        return len(self._batches)


def _as_it_is(batch: Any) -> Any:
    return batch
