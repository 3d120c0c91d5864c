"""How far the program has got through a DataLoader, and the way back there.

Only the loader knows, since its workers take indices from the sampler ahead of the loop. Starting
a pass draws random numbers twice, for the workers' seeds and for the order. A resumed pass makes
both draws from the states that they had then, and leaves the generators as they are now.
"""

import contextlib
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from roundel import _core
from roundel._compat.torch import INDEX_SAMPLER, KEPT_ITERATOR
from roundel.torch._data.samplers import POSITION_KEY, samplers_of
from roundel.torch._recovery import randomness

Snapshot = dict[str, Any]  # of the global generators, and the loader's own


def position_of(loader: DataLoader[Any]) -> "Position":
    """From the first call on, the loader is of a subclass that counts its batches."""
    if POSITION_KEY not in vars(loader):
        vars(loader)[POSITION_KEY] = Position(loader)
        loader.__class__ = _counting_class(type(loader))  # type: ignore[arg-type]
    position: Position = vars(loader)[POSITION_KEY]
    return position


def loaders_of(sampler: object) -> list[DataLoader[Any]]:
    """A sampler has no link to them, so they are searched for."""
    return [
        candidate
        for candidate in gc.get_objects()
        if issubclass(type(candidate), DataLoader)
        and any(one is sampler for one in samplers_of(candidate))
    ]


@dataclass
class _Pass:
    """One `for` loop over the loader."""

    batches: int = 0
    is_resumed: bool = False
    at_seeding: Snapshot | None = None
    at_ordering: Snapshot | None = None


class Position:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = weakref.proxy(loader)  # or its workers would last until a collection
        # Those that are under way, by their iterators. The last to have moved is the last.
        self._passes: weakref.WeakKeyDictionary[object, _Pass] = weakref.WeakKeyDictionary()
        self._starting = _Pass()
        self._at_seeding: Snapshot | None = None  # of the newest workers
        self._saved: dict[str, Any] | None = None  # for the next pass to resume
        self._undo_seeding = contextlib.ExitStack()

    def state(self) -> dict[str, Any]:
        if self._saved is not None:
            return self._saved
        current = next(reversed([*self._passes.values()]), None)
        at_seeding = self._at_seeding if self._keeps_workers() else None
        return {
            "batches": current and current.batches,
            "global_batch": self._global_batch(),
            "epoch": self._epoch(),
            "samplers": [one.state_dict() for one in self._stateful_samplers()],
            "generators": list(map(randomness.state_of, self._generators())),
            "at_seeding": current.at_seeding if current else at_seeding,
            "at_ordering": current and current.at_ordering,
        }

    def random_state(self) -> dict[str, Any]:
        """The random parts of `state()`, as they would be for a pass that began now."""
        now = self._snapshot()
        return {"generators": now["generators"], "at_seeding": now, "at_ordering": now}

    def load(self, state: dict[str, Any]) -> None:
        for sampler in samplers_of(self._loader):
            if state["epoch"] is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(state["epoch"])
        for sampler, saved in zip(self._stateful_samplers(), state["samplers"], strict=False):
            sampler.load_state_dict(saved)
        self._set_generators(state["generators"])
        self._saved = state
        self._passes.clear()
        if self._keeps_workers():
            setattr(self._loader, KEPT_ITERATOR, None)  # its workers have other seeds

    def hand_over_to(self, other: "Position") -> None:
        """For a program that makes a new loader for each epoch."""
        if self._saved is not None and other is not self:
            other.load(self._saved)

    def begin_pass(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        saved, self._saved = self._saved, None
        self._starting = new = _Pass()
        if saved is not None and saved["batches"] is not None and saved["epoch"] == self._epoch():
            new.batches = saved["batches"] * saved["global_batch"] // self._global_batch()
            new.is_resumed, new.at_ordering = True, saved["at_ordering"]
        with self._undo_seeding:
            if saved and saved["at_seeding"] and (new.is_resumed or self._keeps_workers()):
                self._undo_seeding.enter_context(self._as_at(saved["at_seeding"], new.is_resumed))
            if not self._keeps_workers() or getattr(self._loader, KEPT_ITERATOR) is None:
                self._at_seeding = self._snapshot()
            new.at_seeding = self._at_seeding
            batches = _Batches(self, new, start)
            if isinstance(self._loader.dataset, IterableDataset):  # which has no indices to skip
                _drain(itertools.islice(batches.source, new.batches))
        self._passes[batches] = new
        return batches

    def note_batch(self, batches: object, this_pass: _Pass) -> None:
        this_pass.batches += 1
        self._passes.pop(batches, None)
        self._passes[batches] = this_pass

    def note_end(self, batches: object) -> None:
        """The iterator of a peek at the data may be kept, but its pass is over too."""
        for other, one in [*self._passes.items()]:
            if other is batches or one.batches <= 1:
                del self._passes[other]

    def order(self, index_sampler: Iterable[Any]) -> Iterator[Any]:
        if isinstance(self._loader.dataset, IterableDataset):
            return iter(index_sampler)
        return self._order(self._starting, index_sampler)

    def _order(self, this_pass: _Pass, index_sampler: Any) -> Iterator[Any]:
        self._undo_seeding.close()
        if this_pass.at_ordering is None:
            this_pass.at_ordering = self._snapshot()
            yield from index_sampler
            return
        skipped = 0 if self._stateful_samplers() else this_pass.batches
        with self._as_at(this_pass.at_ordering, True):
            indices = iter(index_sampler)
            _drain(itertools.islice(indices, skipped))
            first = list(itertools.islice(indices, 0 if skipped else 1))  # which draws the order
        yield from first
        yield from indices

    @contextlib.contextmanager
    def _as_at(self, then: Snapshot, rewinds_generators: bool) -> Iterator[None]:
        """The loader's own generators may have run ahead of the loop, so a pass replays them."""
        now = self._snapshot()
        randomness.set_global_state(then["global"])
        self._set_generators(then["generators"])
        try:
            yield
        finally:
            randomness.set_global_state(now["global"])
            if not rewinds_generators:
                self._set_generators(now["generators"])

    def _snapshot(self) -> Snapshot:
        generators = list(map(randomness.state_of, self._generators()))
        return {"global": randomness.global_state(), "generators": generators}

    def _set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            randomness.set_state(generator, state)

    def _generators(self) -> list[Any]:
        owners = self._loader, *samplers_of(self._loader)
        found = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        return [value for value in found if isinstance(value, randomness.KINDS)]

    def _stateful_samplers(self) -> list[Any]:
        """These keep their own place."""
        return [one for one in samplers_of(self._loader) if hasattr(one, "load_state_dict")]

    def _epoch(self) -> int | None:
        epochs = (getattr(one, "epoch", None) for one in samplers_of(self._loader))
        return next((int(epoch) for epoch in epochs if hasattr(epoch, "__index__")), None)  # type: ignore[arg-type]

    def _global_batch(self) -> int:
        batch_size = getattr(self._loader.batch_sampler, "batch_size", None) or 1
        return _core.placement().size * int(batch_size)

    def _keeps_workers(self) -> bool:
        return bool(self._loader.persistent_workers and self._loader.num_workers > 0)


class _Batches:
    """In the place of a loader's iterator. Its pass is over once the program lets go of it."""

    def __init__(
        self, position: Position, this_pass: _Pass, start: Callable[[], Iterator[Any]]
    ) -> None:
        self._position, self._pass = position, this_pass
        self._start = start  # which keeps the loader alive
        self.source: Any = start()

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self.source)
        except StopIteration:
            self._position.note_end(self)
            raise
        self._position.note_batch(self, self._pass)
        return batch

    def __len__(self) -> int:
        return len(self.source)


class _Order:
    """In the place of a loader's source of indices."""

    def __init__(self, position: Position, index_sampler: Any) -> None:
        self._position, self._wrapped = position, index_sampler

    def __iter__(self) -> Iterator[Any]:
        return self._position.order(self._wrapped)

    def __len__(self) -> int:
        return len(self._wrapped)


@functools.cache
def _counting_class(base: Any) -> Any:
    class Counting(base):  # type: ignore[misc]
        def __iter__(self) -> Iterator[Any]:
            return position_of(self).begin_pass(super().__iter__)

        def __reduce_ex__(self, _protocol: object) -> Any:
            state = {name: value for name, value in vars(self).items() if name != POSITION_KEY}
            return *getattr(base, "_roundel_maker", (object.__new__, (base,))), state

    def index_sampler(loader: Any) -> _Order:
        return _Order(position_of(loader), getattr(super(Counting, loader), INDEX_SAMPLER))

    setattr(Counting, INDEX_SAMPLER, property(index_sampler))
    Counting.__name__ = Counting.__qualname__ = base.__name__
    return Counting


def _drain(items: Iterator[Any]) -> None:
    for _ in items:
        pass
