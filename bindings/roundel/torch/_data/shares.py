"""The ways in which the ranks divide a loader's data."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from roundel import _basics, _session
from roundel._compat.torch import LoaderIterator
from roundel._objects import allgather_object
from roundel.torch._data import randomness, sameness, streams
from roundel.torch._data.dealing import Dealer
from roundel.torch._data.in_step import in_step, naming_a_skip
from roundel.torch._data.moving import moved
from roundel.torch._data.order import ShardedSampler, has_plain_batches
from roundel.torch._data.samplers import (
    is_stock,
    length_of,
    samplers_of,
    shard_count,
    stateful_samplers_of,
)
from roundel.torch._data.separation import separation
from roundel.torch._distributed.implicit import adapt_torchmetrics
from roundel.torch._gpu import device

Split = Literal["interleaved", "contiguous", "own"]
Start = Callable[[], Iterator[Any]]


class Share:
    """The strategy by which a Pass gets this rank's part of a loader.

    This base class gives all of it, for a loader that a Checkpoint tracks but that is not prepared.
    """

    is_training = True
    counts_epochs = False  # whether set_epoch() is called for the program
    is_prepared = False
    has_own_randomness = False  # whether batches() reads a stream under generators of its own

    def begin_pass(self, loader: DataLoader[Any], number: int) -> None:
        pass

    def finish_pass(self) -> None:
        pass

    def order(self, loader: DataLoader[Any], index_sampler: Iterable[Any]) -> Iterator[Any]:
        """This rank's indices, for a map-style data set."""
        return iter(index_sampler)

    def batches(self, loader: DataLoader[Any], start: Start, is_mid_way: bool) -> Iterator[Any]:
        return start()

    def deliver(self, batch: Any) -> Any:
        return batch

    def draws_at_once(self, loader: DataLoader[Any]) -> bool:
        """Whether its samplers are known to draw from the global generators only as they start."""
        return all(map(is_stock, samplers_of(loader)))

    def draw_alike(
        self, loader: DataLoader[Any], snapshot: Callable[[], dict[str, Any]]
    ) -> dict[str, Any] | None:
        """The generators' states that a pass is to start from, if not the present ones."""
        return None

    def is_alike(self) -> bool:
        """Whether workers may start from the same seed on all ranks."""
        return False

    def salt(self) -> int:
        """Return a number to mix into a stream's seeds, so that this rank's draws are its own."""
        return 0

    def stream_seed(self, own: int) -> int:
        return own


class PreparedShare(Share):
    """The base of prepare()'s three strategies, which the ranks run in step."""

    is_prepared = True

    def __init__(
        self, is_training: bool, models: Sequence[torch.nn.Module], moves_batches: bool
    ) -> None:
        self.name = f"prepared loader {_session.current.names.next_loader()}"
        self.number = _session.current.names.loaders
        self.is_training = self.counts_epochs = is_training
        self.carries_state = False
        self.whole_length: float | None = None  # in batches, of the loader that it came from
        # The number of prepare() calls when it was created, and when its len() was first taken.
        # They tell whether a scheduler could have been sized from this loader.
        self.prepared_at = _session.current.calls_of_prepare
        self.measured_at: float = math.inf
        # In evaluation, for each batch of the newest pass, its samples' places in the data set.
        self.places: list[list[Any]] | None = None
        self._length: int | None = None  # if it is not what the loader's sampler says
        self._reductions_at_start: int | None = None  # of a pass that looks like an evaluation
        self._models = [weakref.ref(model) for model in models]
        self._moves_batches = moves_batches
        self._device = torch.device("cpu")

    def measure(self) -> int | None:
        self.measured_at = min(self.measured_at, _session.current.calls_of_prepare)
        return self._length

    def begin_pass(self, loader: DataLoader[Any], number: int) -> None:
        adapt_torchmetrics()
        models = self._models or _session.current.newest_models
        modes = [model.training for one in models if (model := one()) is not None]
        may_evaluate = not torch.is_grad_enabled() or (modes and not any(modes))
        self._reductions_at_start = _session.current.reductions if may_evaluate else None
        # The collective also makes a rank that iterates alone fail, instead of mistaking its share
        # for all the data.
        name = f"a pass over {self.name}"
        if self.is_training:
            with naming_a_skip():
                separation().compare(name)
            _session.current.carries_state |= self.carries_state
            separation().separate()
        else:
            allgather_object(None, name)
        self._device = device() if self._moves_batches else torch.device("cpu")

    def finish_pass(self) -> None:
        is_evaluation = self._reductions_at_start == _session.current.reductions
        self._reductions_at_start = None
        if is_evaluation and self.is_training and _basics.size() > 1:
            raise ValueError(
                "this loader was prepared for training, but the loop did not train. Each rank has "
                "seen only its share, perhaps with samples repeated, so a metric or a statistic "
                "would be wrong. To evaluate on all ranks together, use prepare(loader, "
                "evaluation=True) and average_metric(). To go through all the data on each rank, "
                "use the original loader"
            )

    def deliver(self, batch: Any) -> Any:
        return batch if self._device.type == "cpu" else moved(batch, self._device)

    def _noting(self, batches: Iterable[Any], place: Callable[..., Any]) -> Iterator[Any]:
        """Yield the batches, and in evaluation record each sample's sort key in `places`.

        `place` makes the key from the batch's number, the sample's position in it, and its index.
        """
        if self.is_training:
            yield from batches
            return
        self.places = places = []
        for step, batch in enumerate(batches):
            indices = enumerate(sameness.indices_in(batch))
            places.append([place(step, at, index) for at, index in indices])
            yield batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_models": []}


class IndexShare(PreparedShare):
    """A map-style loader, whose indices are dealt out."""

    def set_up(self, loader: DataLoader[Any], split: Split) -> None:
        dealer = _dealer_for(loader, self.is_training, split)
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        original = getattr(loader, slot)
        self._sampler = sampler = ShardedSampler(original, dealer, length_of(loader.dataset))
        self._has_compared = sameness.check_same_data(loader)
        self.carries_state = dealer.is_contiguous
        if has_plain_batches(original) and (samples := length_of(original.sampler)):
            self.whole_length = samples / original.batch_size
        else:
            self.whole_length = length_of(original)
        vars(loader)[slot] = sampler
        if length_of(sampler) is not None:
            count = sampler.count_units()
            if has_plain_batches(original):
                dealer.check_enough(len(original.sampler), "sample(s)")
            dealer.check_enough(count, "sample(s)" if has_plain_batches(original) else "batch(es)")

    def begin_pass(self, loader: DataLoader[Any], number: int) -> None:
        super().begin_pass(loader, number)
        # The program may change its data between passes, but not that of persistent workers.
        is_due = number.bit_count() == 1 and not loader.persistent_workers
        if is_due or not self._has_compared:
            self._has_compared, proxy = True, weakref.proxy(loader)
            self._sampler.on_order = lambda order: sameness.check_same_samples(proxy, order)

    def order(self, loader: DataLoader[Any], index_sampler: Iterable[Any]) -> Iterator[Any]:
        rank = _basics.rank()

        def place(step: int, at: int, index: Any) -> tuple[int, ...]:
            in_order = (rank, step, at) if self.carries_state else (step, rank, at)
            return (index, *in_order) if isinstance(index, int) else (0, *in_order)

        return self._noting(index_sampler, place)

    def batches(self, loader: DataLoader[Any], start: Start, is_mid_way: bool) -> Iterator[Any]:
        before, source = self._sampler.passes, start()
        if not isinstance(source, LoaderIterator) and self._sampler.passes == before:
            raise TypeError(
                f"this {loader.__class__.__name__} does not start its sampler with each pass, so "
                "prepare() cannot shard it. Use a plain DataLoader, with persistent_workers=True "
                "if the workers should stay alive between epochs"
            )
        return source


class StreamShare(PreparedShare):
    """An iterable data set, which every rank reads in full with the same random numbers."""

    has_own_randomness = True

    def set_up(self, loader: DataLoader[Any], split: Split) -> None:
        self._dealer = _dealer_for(loader, self.is_training, split)
        self._seed = 0
        with contextlib.suppress(TypeError):
            count = len(loader.dataset)  # type: ignore[arg-type]
            self._length = self._dealer.steps(count)
            self.whole_length = count / self._dealer.batch_size

    def batches(self, loader: DataLoader[Any], start: Start, is_mid_way: bool) -> Iterator[Any]:
        self._seed = randomness.shared_seed(loader.generator)
        self.places = None if self.is_training else []
        return streams.shared(loader, start, self._dealer, self._seed, is_mid_way, self.places)

    def stream_seed(self, own: int) -> int:
        return self._seed


class OwnShare(PreparedShare):
    """Data of which each rank has its part already. In training it is only kept in step."""

    def set_up(self, loader: DataLoader[Any], split: Split) -> None:
        self._is_uneven = False
        sameness.check_sharding_samplers(loader)
        if split != "own" and not isinstance(loader.dataset, IterableDataset):
            sameness.check_same_dataset(loader)
        if not self.is_training:
            _check_unpadded(loader)
        lengths = allgather_object(length_of(loader), "the length of a prepared loader")
        if None in lengths:
            return
        if not any(lengths):
            raise ValueError("the loader is empty on every rank. Check that the data was found")
        if type(loader.sampler) is DistributedSampler:  # which would pad a single sample
            count = len(loader.sampler.dataset)  # type: ignore[arg-type]
            Dealer(0, _basics.size(), 1, self.is_training).check_enough(count, "sample(s)")
        if len(set(lengths)) > 1 and self.is_training:
            self._length = (min if _drops_last(loader) else max)(lengths)

    def begin_pass(self, loader: DataLoader[Any], number: int) -> None:
        super().begin_pass(loader, number)
        if self.is_training:
            batches = loader.batch_sampler
            length = length_of(batches) if has_plain_batches(batches) else None
            lengths = set(allgather_object(length, f"the length of {self.name}"))
            self._is_uneven = len(lengths) > 1 or None in lengths

    def order(self, loader: DataLoader[Any], index_sampler: Iterable[Any]) -> Iterator[Any]:
        if self._is_uneven:
            may_be_spent = bool(stateful_samplers_of(loader))
            return in_step(index_sampler.__iter__, _drops_last(loader), self.name, may_be_spent)
        rank = _basics.rank()
        is_sharded = any(shard_count(one) > 1 for one in samplers_of(loader))

        def place(step: int, at: int, index: Any) -> tuple[int, ...]:
            return 0 if is_sharded else rank, index if isinstance(index, int) else 0, rank, step, at

        return self._noting(index_sampler, place)

    def batches(self, loader: DataLoader[Any], start: Start, is_mid_way: bool) -> Iterator[Any]:
        if self.is_training and isinstance(loader.dataset, IterableDataset):
            return in_step(start, _drops_last(loader), self.name, is_mid_way)
        return start()

    def draw_alike(
        self, loader: DataLoader[Any], snapshot: Callable[[], dict[str, Any]]
    ) -> dict[str, Any] | None:
        """Start a pass from the same random state on all ranks, if the program seeded them alike.

        A sampler or a stream may shuffle all the data with one seed, and then take its slice.
        """
        may_slice = isinstance(loader.dataset, IterableDataset) or not super().draws_at_once(loader)
        if not may_slice or not self.is_alike():
            return None
        seeds = randomness.mixed(randomness.shared_seed())
        alike = {key: seeds[key] for key in separation().were_alike & {*seeds}}
        with randomness.seeded_for_a_while(alike):
            return snapshot()

    def draws_at_once(self, loader: DataLoader[Any]) -> bool:
        return not self._is_uneven and super().draws_at_once(loader)

    def is_alike(self) -> bool:
        return separation().has_begun and bool(separation().were_alike)

    def salt(self) -> int:
        return _basics.rank() * self.is_training


def share_for(
    loader: DataLoader[Any],
    is_training: bool,
    split: Split,
    models: Sequence[torch.nn.Module],
    moves_batches: bool,
) -> PreparedShare:
    """Choose the strategy for `loader`, a copy whose samplers it changes. It is collective."""
    if not is_training and _remove_padding(loader):
        split = "interleaved"
    is_iterable = isinstance(loader.dataset, IterableDataset)
    shards_itself = any(shard_count(one) > 1 for one in samplers_of(loader))
    kind: type[OwnShare | StreamShare | IndexShare] = StreamShare if is_iterable else IndexShare
    if split == "own" or shards_itself or (is_iterable and _basics.size() == 1):
        kind = OwnShare
    share = kind(is_training, models, moves_batches)
    share.set_up(loader, split)
    return share


def _dealer_for(loader: DataLoader[Any], is_training: bool, split: Split) -> Dealer:
    batches: Any = loader.batch_sampler
    batch_size = batches.batch_size if has_plain_batches(batches) else 1
    if batches is None and has_plain_batches(loader.sampler):  # the data set takes lists of indices
        batch_size = loader.sampler.batch_size  # type: ignore[attr-defined]
    options = is_training, _drops_last(loader), split == "contiguous"
    return Dealer(_basics.rank(), _basics.size(), batch_size, *options)


def _drops_last(loader: DataLoader[Any]) -> bool:
    index_sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return bool(getattr(index_sampler, "drop_last", False))


def _remove_padding(loader: DataLoader[Any]) -> bool:
    """Takes a DistributedSampler out, and returns whether there was one."""
    batches: Any = loader.batch_sampler
    sampler: Any = batches.sampler if has_plain_batches(batches) else loader.sampler
    pads = isinstance(sampler, DistributedSampler) and is_stock(sampler)
    if not pads or sampler.num_replicas != _basics.size():
        return False
    vars(loader)["sampler"] = whole = SequentialSampler(sampler.dataset)
    if batches is not None:
        vars(loader)["batch_sampler"] = BatchSampler(whole, batches.batch_size, batches.drop_last)
    return True


def _check_unpadded(loader: DataLoader[Any]) -> None:
    """Raise if a sampler repeats samples to even out the ranks. It is collective."""
    sharding = [one for one in samplers_of(loader) if shard_count(one) == _basics.size() > 1]
    sampler = next((one for one in sharding if one is not loader.batch_sampler), None)
    if sampler is None:
        return
    lengths = allgather_object(length_of(sampler) or 0, "the length of a sampler")
    if sum(lengths) > (length_of(loader.dataset) or math.inf):
        raise ValueError(
            f"this {type(sampler).__name__} pads the data set to {sum(lengths)} samples, so some "
            "would count twice. For evaluation, remove the sampler: prepare() shards the data "
            "without padding"
        )
