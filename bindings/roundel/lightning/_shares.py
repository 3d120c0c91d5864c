"""What Lightning's loops go through in place of a loader: this rank's share of it."""

import contextlib
import math
from array import array
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from roundel._maximum import start_max
from roundel._objects import allgather_object
from roundel.torch._data.randomness import global_state, set_global_state
from roundel.torch._data.samplers import length_of

NO_BATCH = object()  # in a step of evaluation for which only other ranks have samples


@contextlib.contextmanager
def explaining_own_split() -> Iterator[None]:
    """Add Lightning's remedy to `prepare()`'s error about data that is already divided."""
    try:
        yield
    except ValueError as error:
        if 'split="own"' not in str(error):
            raise
        raise ValueError(
            f'{error}. Under Lightning, give the Trainer hvd.prepare(loader, split="own"), and '
            "add evaluation=True for a loader that is not for training. If every loader is "
            "already divided among the ranks, pass Trainer(use_distributed_sampler=False)"
        ) from None


class Share:
    """The part of `whole` that `loader` yields on this rank."""

    def __init__(self, whole: Any, loader: Any) -> None:
        self.whole = whole
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        if name not in ("dataset", "sampler", "batch_sampler"):  # all that Lightning looks at
            raise AttributeError(name)
        return getattr(self._loader if hasattr(self.whole, name) else self.whole, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        """A generator, since Lightning calls `iter()` before it sets the sampler's epoch."""
        with explaining_own_split():
            yield from self._loader


class EvaluationShare(Share):
    """Has the same number of steps on all ranks. It pads with NO_BATCH, and repeats no sample."""

    def __init__(self, whole: Any, loader: Any, can_fill_up: bool) -> None:
        super().__init__(whole, loader)
        self._can_fill_up = can_fill_up
        self._lengths = allgather_object(length_of(loader), "the length of a loader")

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError("the loader has no length")
        return int(max(self._lengths))

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        while True:
            batch = next(batches, NO_BATCH)
            flags = array("b", [batch is not NO_BATCH, batch is NO_BATCH])
            start_max(flags, "the end of a loader", 0).wait()
            is_any_left, is_any_lacking = flags
            if not is_any_left:
                return
            if is_any_lacking and not self._can_fill_up:
                raise ValueError(
                    "some ranks have run out of data and have no batch for this step. They "
                    "cannot skip a step that takes `dataloader_iter`, so make it take `batch` "
                    "instead"
                )
            yield batch


class ResumableShare(Share):
    """For training, with a loader that has a `state_dict()`.

    `positions` has a checkpoint's state for each such loader, and the first pass takes its own.
    """

    def __init__(self, whole: Any, loader: Any, trainer: Trainer, positions: list[Any]) -> None:
        super().__init__(whole, loader)
        self._trainer = trainer
        self._positions = positions
        self._is_in_pass = False
        self._before_last_batch: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        # With no length to go by, Lightning reads one batch ahead to see the end coming.
        limit = self._trainer.limit_train_batches
        is_read_ahead = length_of(self) is None and not isinstance(limit, int)
        if self._positions:
            self._resume(self._positions.pop(0), is_read_ahead)
        self._is_in_pass, self._before_last_batch = True, None
        position = None
        for batch in super().__iter__():
            if is_read_ahead:
                self._before_last_batch, position = position, self._loader.state_dict()
            yield batch
        self._is_in_pass, self._before_last_batch = False, None

    def state_dict(self) -> dict[str, Any]:
        is_ahead = self._before_last_batch and self._trainer.num_training_batches == math.inf
        state = self._before_last_batch if is_ahead else self._loader.state_dict()
        return {"loader": state, "is_in_pass": self._is_in_pass, "random": global_state()}

    def load_state_dict(self, state: Any) -> None:
        """Lightning calls this only for a checkpoint that another strategy wrote."""
        self._loader.load_state_dict(state)

    def _resume(self, position: dict[str, Any], is_read_ahead: bool) -> None:
        self._loader.load_state_dict(position["loader"])
        batches_done = self._trainer.fit_loop.epoch_loop.batch_progress.current.completed
        if position["is_in_pass"] and batches_done == 0 and not is_read_ahead:
            # Lightning ends an epoch by counting, so the loader has not heard of that one's end.
            next(iter(self._loader), None)
        # Or a seeded program would shuffle its next epoch as it did its first.
        set_global_state(position["random"])


class LoaderView:
    """What `trainer.train_dataloader` and the like give the program.

    It is the program's loader, so one rank may look into it alone, but with the share's length.
    """

    def __init__(self, share: Share) -> None:
        self.share = share

    def __getattr__(self, name: str) -> Any:
        if name == "share":  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.share.whole, name)

    def __len__(self) -> int:
        return len(self.share)

    def __iter__(self) -> Iterator[Any]:
        yield from self.share.whole
