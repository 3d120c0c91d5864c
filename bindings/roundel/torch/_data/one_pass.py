"""One `for` loop over a loader, run in such a way that it can be resumed later.

A pass draws its order from the program's generators, as a plain loader does, and records their
states. All later draws come from generators of its own. A resumed pass can therefore rebuild the
same order from the recorded states, and skip the indices that the loop has already had. A stream
(an iterable data set) has no indices, so it is read again up to the saved position.
"""

import collections
import contextlib
import copy
import functools
import itertools
import pickle
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from roundel import _basics
from roundel._compat.torch import KEPT_ITERATOR, LoaderIterator, tell_workers_at_reset
from roundel.torch._data import randomness, workers
from roundel.torch._data.fingerprint import Fingerprint, digest_of
from roundel.torch._data.randomness import OtherRandomness, mixed, seeds_from
from roundel.torch._data.samplers import generators_of, overriding, owners_of, stateful_samplers_of
from roundel.torch._data.shares import Share, Start
from roundel.torch._data.stateful import keeps_place, own_state

Snapshot = dict[str, Any]  # of the global generators, and the loader's own


class Pass:
    """One pass over a loader. Position saves and restores its public attributes."""

    def __init__(self, loader: DataLoader[Any], share: Share, number: int) -> None:
        self._loader = weakref.proxy(loader)  # or its workers would last until a collection
        self._share = share
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._keeps_place = keeps_place(loader)
        # Listed now, since `generator` is another one while the plain loader starts.
        self._generators = generators_of_pass(loader)
        # the generators' start, if all ranks must draw the same
        self._alike: Snapshot | None = None
        self._first_states: list[bytes] | None = None  # of the samplers that have a state_dict()
        # The samplers' states before each batch that a worker has prefetched.
        self._states_before: dict[int, list[bytes]] = {}

        self.number = number  # of the passes before it
        self.batches = 0  # that the loop has had
        self.is_resumed = False
        self.may_be_spent = False  # whether a restored sampler may be at the end of the last pass
        # Whether resuming skips batches. Not if a sampler or the data set restores its own
        # position.
        self.skips = True
        self.at_seeding: Snapshot | None = None  # as it started
        self.at_ordering: Snapshot | None = None  # as it drew its first indices
        self.first_batch: str | None = None  # a digest, for a stream
        self.at_start: Any = None  # a stateful loader's own state, if it has workers
        # Persistent workers keep the seed that they were started with.
        self.worker_seed: int | None = None
        own = loader.generator or torch.default_generator
        self.seed = randomness.seed_from(own.get_state())
        if keeps_workers(loader):
            self.seed = hash((self.seed, number))

    def start(self, start: Start) -> Iterator[Any]:
        """Returns the batches that are left. `start` is the plain loader's `__iter__`."""
        if not self.is_resumed:
            self._first_states = self._sampler_states()
            self._alike = self._share.draw_alike(self._loader, self._generators_now)
            self.at_seeding = self._alike or self._generators_now()
            if self._alike is not None:
                self.seed = randomness.seed_from(self._alike["global"]["torch"])
        # A map-style loader whose class has an __iter__ of its own may not ask for indices either.
        is_read = self._is_stream or (self.at_ordering is None and self.batches > 0)
        is_replayed = is_read and (self.is_resumed or self._alike is not None)
        with contextlib.ExitStack() as stack:
            if is_replayed and self.at_seeding is not None:
                stack.enter_context(self._as_at(self.at_seeding, rewinds_generators=False))
            begin = functools.partial(self._begin, start, self.is_resumed and not is_read)
            source = self._share.batches(self._loader, begin, self.is_resumed and not self.skips)
            return self._read_up_to_place(source) if is_read else source

    def order(self, index_sampler: Iterable[Any]) -> Iterator[Any]:
        """The indices that the plain loader is to load."""
        if self._is_stream:
            return itertools.starmap(self._seeded_for_stream, enumerate(index_sampler))
        return self._order(index_sampler)

    def samplers_at_place(self) -> tuple[list[Any], bool]:
        """Return the samplers' states at the loop's position, and whether they are unchanged."""
        states = self._states_before.get(self.batches) or self._sampler_states()
        return list(map(pickle.loads, states)), not states or states == self._first_states

    def _begin(self, start: Start, has_drawn: bool) -> Iterator[Any]:
        """Starts the plain loader, which draws a seed for its workers unless they are running."""
        loader = self._loader
        settings: dict[str, Any] = {"in_order": True}
        if keeps_workers(loader):
            if self.worker_seed is None:
                draw = torch.empty((), dtype=torch.int64, device="cpu")
                self.worker_seed = int(draw.random_(generator=loader.generator))
            settings["generator"] = torch.Generator().manual_seed(self.worker_seed)
        elif has_drawn:
            settings["generator"] = torch.Generator().manual_seed(self.seed)
        kept = None
        if self._seeds_batches():
            seeds = mixed(self.seed, _basics.rank(), -1 - self.batches)
            first = functools.partial(workers.start_for_batches, loader.worker_init_fn, seeds)
            settings["worker_init_fn"] = first
        elif self._is_stream and keeps_workers(loader) and not self._keeps_place:
            first = functools.partial(workers.start_for_passes, loader.worker_init_fn, self.number)
            settings["worker_init_fn"], kept = first, getattr(loader, KEPT_ITERATOR)
        message = workers.SeededPass(self.number)
        with overriding(loader, settings), tell_workers_at_reset(kept, message):
            source = start()
            if (
                self._is_stream
                and self._keeps_place
                and loader.num_workers
                and self.at_start is None
            ):
                self.at_start = copy.deepcopy(own_state(loader))
            if isinstance(source, LoaderIterator):
                return source
            # A subclass's generator starts the plain loader only when it is asked for a batch.
            return itertools.chain(list(itertools.islice(source, 1)), source)

    def _read_up_to_place(self, source: Iterator[Any]) -> Iterator[Any]:
        head = list(itertools.islice(source, 1))
        if self.skips:
            first = digest_of(Fingerprint(head).values()).hex()
            if self.first_batch not in (None, first):
                raise ValueError(
                    "this iterable data set gives different samples than when the state was saved, "
                    "so the saved position cannot be found in it. Seed its random generators, or "
                    "leave the loader out of the checkpoint, so that the epoch starts again"
                )
            self.first_batch = first
        if self._is_stream and not self._share.has_own_randomness and self.at_seeding is not None:
            seeds = mixed(seeds_from(self.at_seeding["global"]), self._share.salt())
            source = OtherRandomness(seeds).around_each(source)
        batches = itertools.chain(head, source)
        drain(itertools.islice(batches, self.batches * self.skips))
        return batches

    def _order(self, index_sampler: Iterable[Any]) -> Iterator[Any]:
        skipped = self.batches * self.skips
        self.at_ordering = self.at_ordering or self._alike
        with contextlib.ExitStack() as stack:
            if self.at_ordering is None:
                self.at_ordering = self._generators_now()
            else:
                states = self._sampler_states()  # which may include a generator's
                stack.enter_context(self._as_at(self.at_ordering, rewinds_generators=True))
                for sampler, state in zip(stateful_samplers_of(self._loader), states, strict=True):
                    if not self.skips and generators_of([sampler]):
                        sampler.load_state_dict(pickle.loads(state))
            for _ in range(1 + self.may_be_spent):
                indices = self._share.order(self._loader, index_sampler)
                if self._loader.num_workers and stateful_samplers_of(self._loader):
                    indices = self._noting_states(indices, self.batches - skipped)
                if head := list(itertools.islice(indices, 1)):
                    break
        if not self._share.draws_at_once(self._loader):
            later = OtherRandomness(mixed(seeds_from(self.at_ordering["global"])))
            indices = later.around_each(indices)
        left = itertools.islice(itertools.chain(head, indices), skipped, None)
        if not self._seeds_batches():
            yield from left
            return
        for number, batch in enumerate(left, self.batches):
            yield workers.Seeded(batch, mixed(self.seed, _basics.rank(), number))

    def _seeds_batches(self) -> bool:
        """Whether to seed the workers for each batch.

        Not in evaluation with a `worker_init_fn`, which may give every pass the same numbers on
        purpose.
        """
        is_free = self._share.is_training or self._loader.worker_init_fn is None
        return is_free and not self._is_stream and self._loader.num_workers > 0

    def _seeded_for_stream(self, number: int, indices: Any) -> Any:
        count, salt = self._loader.num_workers, self._share.salt()
        is_first = number < max(count, 1)  # of a worker's
        # Workers that got the same seed on all ranks get different ones after their first batch.
        parts = salt and self._share.is_alike() and not is_first and number < 2 * count
        # A stream that is not read again on resuming needs a seed for every batch.
        is_due = self._keeps_place and (keeps_workers(self._loader) or not is_first)
        if not parts and not is_due:
            return indices
        seeds = mixed(self._share.stream_seed(self.seed), 0 if is_first else salt, number)
        if count:
            return workers.Seeded(indices, seeds)
        randomness.seed_generators(seeds)  # seeds the pass's generators, which are swapped in here
        return indices

    def _noting_states(self, indices: Iterator[Any], first: int) -> Iterator[Any]:
        """Record the samplers' states before each batch, since workers prefetch indices."""
        for number in itertools.count(first):
            before = self._sampler_states()
            batch = list(itertools.islice(indices, 1))
            if self._sampler_states() != before:  # or else it is the program that moves it on
                self._states_before[number] = before
            self._states_before.pop(self.batches - 1, None)
            if not batch:
                return
            yield from batch

    def _sampler_states(self) -> list[bytes]:
        return [pickle.dumps(one.state_dict()) for one in stateful_samplers_of(self._loader)]

    @contextlib.contextmanager
    def _as_at(self, then: Snapshot, rewinds_generators: bool) -> Iterator[None]:
        """Run the block with the generators as they were `then`, and restore them afterwards.

        With `rewinds_generators`, the loader's own generators are not restored. Prefetching had
        moved them ahead of the loop, so they must continue from `then`.
        """
        now = self._generators_now()
        self._put_back(then)
        try:
            yield
        finally:
            self._put_back(now | {"generators": []} if rewinds_generators else now)

    def _generators_now(self) -> Snapshot:
        return snapshot_of(self._generators)

    def _put_back(self, snapshot: Snapshot) -> None:
        randomness.set_global_state(snapshot["global"])
        set_generators(self._generators, snapshot["generators"])


def keeps_workers(loader: DataLoader[Any]) -> bool:
    return bool(loader.persistent_workers and loader.num_workers > 0)


def generators_of_pass(loader: DataLoader[Any]) -> list[Any]:
    """Return the generators that decide the order. Those of a map-style data set do not."""
    owners = owners_of(loader)
    return generators_of(owners if isinstance(loader.dataset, IterableDataset) else owners[:-1])


def snapshot_of(generators: list[Any]) -> Snapshot:
    states = list(map(randomness.state_of, generators))
    return {"global": randomness.global_state(), "generators": states}


def set_generators(generators: list[Any], states: list[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        randomness.set_state(generator, state)


def drain(items: Iterator[Any]) -> None:
    collections.deque(items, maxlen=0)
