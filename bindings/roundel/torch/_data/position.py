"""The one owner of a loader's order, epoch, position and seeds."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset

from roundel import _basics, _session
from roundel._compat.torch import KEPT_ITERATOR
from roundel.torch._data import randomness, stateful
from roundel.torch._data.one_pass import (
    Pass,
    drain,
    generators_of_pass,
    keeps_workers,
    set_generators,
    snapshot_of,
)
from roundel.torch._data.samplers import (
    KeepsOwnEpoch,
    epoch_of,
    epoch_owners_of,
    generators_of,
    owners_of,
    stateful_samplers_of,
)
from roundel.torch._data.shares import Share, Start

_END = object()


class Progress(Protocol):
    """What a Checkpoint knows of the program, which shows why a loop was left early."""

    def epoch(self) -> int:
        """The program's count of epochs, or 0."""

    def training(self) -> object:
        """Return a value that changes with each backward pass or step. None if no optimizer."""

    def begin_pass(self, is_resumed: bool) -> None:
        """Called as the program starts on the loader."""


@dataclass(eq=False)
class _Loop:
    """A pass, and what the program was doing at the time."""

    of: Pass
    epochs: list[int | None]  # of the samplers and the data set, as it began
    training: list[object]  # likewise
    counted: int  # the program's epoch, at its last batch
    uncounted: int = 0  # how many earlier passes the program's epoch count has missed
    epochs_after: list[int | None] | None = None  # once it has been left


class Position:
    """A loader's epoch, position and seeds, and the loops over it that are open.

    The position is counted as batches reach the loop. The sampler cannot tell it, because workers
    prefetch indices.
    """

    def __init__(self, loader: DataLoader[Any], share: Share) -> None:
        self._reference = weakref.ref(loader)  # or its workers would last until a collection
        self.share = share
        self.watchers: list[weakref.ref[Progress]] = []
        self.newest: Pass | None = None
        self._passes = 0
        self._worker_seed: int | None = None
        self._live: list[_Loop] = []  # open loops, ending with the one that last got a batch
        self._left: _Loop | None = None  # the last loop, if it was left by `break`
        self._ended: _Loop | None = None  # the last to have been trained on, however it ended
        self._saved: dict[str, Any] | None = None  # for the next pass to resume
        # The last pass, if persistent workers read a stateful stream. torchdata cannot restore them
        # as they are between passes, so a resumed run reads that pass again to bring them there.
        self._before: dict[str, Any] | None = None

    @property
    def _loader(self) -> DataLoader[Any]:
        loader = self._reference()
        assert loader is not None
        return loader

    def state_dict(self) -> dict[str, Any]:
        if self._saved is not None:
            return self._saved
        loader, loop = self._loader, self._unfinished()
        state: dict[str, Any] = {
            "batches": None,
            "global_batch": self._global_batch(),
            "rank": [_basics.rank(), _basics.size()],
            "passes": self._passes,
            "epochs": self._epochs(),
            "samplers": [one.state_dict() for one in stateful_samplers_of(loader)],
            "generators": list(map(randomness.state_of, generators_of(owners_of(loader)))),
            "worker_seed": self._worker_seed,
            "at_seeding": None,
            "at_ordering": None,
        }
        if loop is not None:
            place = self._place_in(loop)
            return state | place | stateful.state_within_pass(loader, loop.of.at_start)
        if self._before is not None:
            state |= {"before": state | self._before, "loader": self._before["at_start"]}
        return state | stateful.state_between_passes(loader)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loader = self._loader
        if "epochs" not in state:
            state = self._upgraded(state)
        self._passes, self._worker_seed = state["passes"], state["worker_seed"]
        for owner, epoch in zip(epoch_owners_of(loader), state["epochs"], strict=False):
            if epoch is not None or (self.share.counts_epochs and self._passes):
                owner.set_epoch(self._passes if epoch is None else epoch)
        for sampler, saved in zip(stateful_samplers_of(loader), state["samplers"], strict=False):
            sampler.load_state_dict(saved)
        set_generators(generators_of(owners_of(loader)), state["generators"])
        stateful.load(loader, state)
        self._saved, self._live, self._left, self._ended = state, [], None, None
        if keeps_workers(loader):
            setattr(loader, KEPT_ITERATOR, None)  # its workers have other seeds

    def will_resume(self) -> bool:
        """Whether the next pass goes on from the middle of one."""
        return self._saved is not None and self._saved["batches"] is not None

    def resume_after(self, batches: int | None) -> None:
        """Resume from a saved state that has only the number of batches."""
        self._saved = self.state_dict() | {"batches": batches, "skips": True, "first_batch": None}
        self._saved["at_ordering"] = snapshot_of(generators_of_pass(self._loader))
        if isinstance(self._loader.dataset, IterableDataset):
            self._saved = None  # the state was not of the iterator that the loop used

    def random_state(self) -> dict[str, Any]:
        """The random parts of `state_dict()`, as they would be for a pass that began now."""
        now = snapshot_of(generators_of_pass(self._loader))
        generators = list(map(randomness.state_of, generators_of(owners_of(self._loader))))
        return {"generators": generators, "at_seeding": now, "at_ordering": now}

    def hand_over_to(self, other: "Position") -> None:
        """Pass on a restored position, for a program that creates a new loader for each epoch."""
        if self._saved is not None and other is not self:
            other.load_state_dict(self._saved)

    def begin_pass(self, start: Start) -> Iterator[Any]:
        """Start or resume a pass, and return its iterator. It is collective if prepared."""
        loader, saved = self._loader, self._saved
        self._saved = self._left = None
        if saved is not None and saved["batches"] is not None and saved["epochs"] != self._epochs():
            self._passes += 1  # the program has set another epoch
            stateful.forget(loader)
            saved = None
        self.share.begin_pass(loader, self._passes)
        if saved is not None and "before" in saved:
            rest = self._new_pass(saved["before"]).start(start)
            if saved["before"]["is_finished"]:
                drain(rest)
        new = self._new_pass(saved)
        new.may_be_spent = saved is not None and bool(saved["samplers"]) and not new.is_resumed
        for watcher in filter(None, (one() for one in self.watchers)):
            watcher.begin_pass(new.is_resumed)
        loop = _Loop(new, self._epochs(), self._training(), self._counted())
        source = new.start(start)
        self._worker_seed = new.worker_seed
        self._live.append(loop)
        return _Batches(self, loop, source)

    def order(self, index_sampler: Iterable[Any]) -> Iterator[Any]:
        return iter(index_sampler) if self.newest is None else self.newest.order(index_sampler)

    def note_batch(self, loop: _Loop) -> None:
        this_pass = loop.of
        this_pass.batches += 1
        loop.counted = self._counted()
        if loop in self._live[:-1]:
            self._live.remove(loop)
            self._live.append(loop)
        # Another thread would be reading ahead of the loop, by as much as it happens to.
        if self.share.is_prepared and threading.current_thread() is threading.main_thread():
            _session.current.batch = _session.Batch(self.share, this_pass.number, this_pass.batches)

    def note_end(self, loop: _Loop, is_finished: bool) -> None:
        """Record that a loop has ended, and advance the samplers' epochs.

        Advancing them here and not at the next start lets the program's own `set_epoch()` win.
        """
        if loop not in self._live:
            return
        was_last = loop is self._live[-1]
        # The iterator of a peek at the data may be kept, but its pass is over too.
        self._live = [
            one for one in self._live if one is not loop and (one.of.batches > 1 or not is_finished)
        ]
        if (batch := _session.current.batch) is not None and batch.loader is self.share:
            _session.current.batch = None
        if not is_finished and not loop.of.batches:
            return
        self._passes += 1
        if loop.of.at_start is not None and keeps_workers(self._loader):
            ending = {"at_start": loop.of.at_start, "is_finished": is_finished}
            self._before = self._place_in(loop) | ending
        for owner, epoch in zip(epoch_owners_of(self._loader), loop.epochs, strict=False):
            is_ours = self.share.counts_epochs and not isinstance(owner, KeepsOwnEpoch)
            if is_ours and epoch_of(owner) == epoch:  # or else the program has set it
                owner.set_epoch(self._passes if epoch is None else epoch + 1)
        if not _has_changed(loop.training, self._training(), loop):
            return
        # A program may update its `epoch` entry only when it saves, so count the passes that it has
        # not.
        if self._ended is not None and self._ended.counted == loop.counted:
            loop.uncounted = self._ended.uncounted + 1
        self._ended = loop
        if was_last and not is_finished:
            self._left, loop.epochs_after = loop, self._epochs()

    def _place_in(self, loop: _Loop) -> dict[str, Any]:
        samplers, skips = loop.of.samplers_at_place()
        return {
            "batches": loop.of.batches,
            "passes": loop.of.number,
            "epochs": loop.epochs,
            "samplers": samplers,
            "skips": skips,
            "seed": loop.of.seed,
            "at_seeding": loop.of.at_seeding,
            "at_ordering": loop.of.at_ordering,
            "first_batch": loop.of.first_batch,
        }

    def _unfinished(self) -> _Loop | None:
        """The pass that a resumed run is to go on with, if any."""
        live, left = self._live[-1] if self._live else None, self._left
        if left is not None:
            is_counted = self._counted() > left.counted + left.uncounted
            if is_counted or left.epochs_after != self._epochs():
                left = None  # the program has moved on to the next epoch
        if live is None or live.of.batches > 1:
            return live or left
        if left is not None and left.of.batches > 1:
            return left
        return live if _has_changed(live.training, self._training(), live) else left

    def _new_pass(self, saved: dict[str, Any] | None) -> Pass:
        self.newest = new = Pass(self._loader, self.share, self._passes)
        new.worker_seed = self._worker_seed
        if saved is None or saved["batches"] is None:
            return new
        new.is_resumed, new.skips = True, saved["skips"]
        new.batches = saved["batches"] * saved["global_batch"] // self._global_batch()
        new.seed = saved.get("seed", new.seed)
        new.at_seeding, new.at_ordering = saved["at_seeding"], saved["at_ordering"]
        new.at_start = saved.get("at_start")
        here = [_basics.rank(), _basics.size()], self._global_batch()
        if (saved.get("rank"), saved["global_batch"]) == here:
            new.first_batch = saved["first_batch"]
        return new

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """Convert a state of the earliest format 1, which had one epoch and no seeds."""
        loader, start = self._loader, state["at_seeding"]
        is_stream = isinstance(loader.dataset, IterableDataset)
        epochs = [
            epoch
            if state["epoch"] is None or epoch is None or owner is loader.dataset
            else state["epoch"]
            for owner, epoch in zip(epoch_owners_of(loader), self._epochs(), strict=True)
        ]
        has_workers = start is not None and keeps_workers(loader)
        return state | {
            "passes": state["epoch"] or 0,
            "epochs": epochs,
            "skips": is_stream or not stateful_samplers_of(loader),
            "worker_seed": randomness.seed_from(start["global"]["torch"]) if has_workers else None,
        }

    def _epochs(self) -> list[int | None]:
        return list(map(epoch_of, epoch_owners_of(self._loader)))

    def _counted(self) -> int:
        return max((one.epoch() for each in self.watchers if (one := each())), default=0)

    def _training(self) -> list[object]:
        marks = (watcher.training() for one in self.watchers if (watcher := one()) is not None)
        return [mark for mark in marks if mark is not None]

    def _global_batch(self) -> int:
        batch_size = getattr(self._loader.batch_sampler, "batch_size", None) or 1
        return _basics.size() * int(batch_size)


def _has_changed(before: list[object], now: list[object], loop: _Loop) -> bool:
    """Whether the program trained during a pass. With no optimizer to ask, assume that it did."""
    return not now or before != now or loop.of.is_resumed


class _Batches:
    """Wraps a loader's iterator to count batches. Dropping it counts as leaving the loop."""

    def __init__(self, position: Position, loop: _Loop, source: Iterator[Any]) -> None:
        self._position, self._loop, self._source = position, loop, source
        self._loader = position._loader  # which must outlive the pass

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        batch = next(self._source, _END)
        if batch is _END:
            self._position.note_end(self._loop, is_finished=True)
            if self._loop.of.batches and not self._loop.of.is_resumed:
                self._position.share.finish_pass()
            raise StopIteration
        self._position.note_batch(self._loop)
        return self._position.share.deliver(batch)

    def __len__(self) -> int:
        return len(self._loader)

    def __del__(self) -> None:
        if self._position._reference() is not None:  # which a collection may have cleared
            self._position.note_end(self._loop, is_finished=False)
