"""A map-style loader's indices: every rank takes its share of the order that rank 0 draws."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from roundel._objects import broadcast_object
from roundel.torch._data.dealing import Dealer
from roundel.torch._data.sameness import check_not_sharded_by_hand
from roundel.torch._data.samplers import Sharding, is_stock

_UNITS_AT_ONCE = 1 << 16  # since a sampler may have no end


def first_ranks_order(
    units: Iterable[Any],
    at_once: int = _UNITS_AT_ONCE,
    check: Callable[[list[Any], list[Any]], None] | None = None,
) -> Iterator[Any]:
    """Yield the units that rank 0 draws, on every rank. It is collective.

    Every rank draws too, so that generators which were seeded alike stay in step. `check` gets the
    first units that this rank has drawn, and those of rank 0.
    """
    remaining = iter(units)
    while True:
        own = [_compact(unit) for unit in itertools.islice(remaining, at_once)]
        agreed = broadcast_object(own, 0, "the order of a prepared loader")
        if check is not None:
            check(own, agreed)
            check = None
        yield from agreed
        if len(agreed) < at_once:
            return


def _compact(unit: Any) -> Any:
    """Copy a unit for pickling. A tensor view would take its base along, and lists are reused."""
    if type(unit) is list:
        return [index if type(index) is int else _compact(index) for index in unit]
    if type(unit) is not int and isinstance(unit, torch.Tensor):
        return unit.clone() if unit.ndim else unit.item()
    return unit


def has_plain_batches(index_sampler: object) -> bool:
    """Whether it is PyTorch's BatchSampler, whose samples can be regrouped into other batches."""
    return isinstance(index_sampler, BatchSampler) and is_stock(index_sampler)


def refuse_rebuilding() -> NoReturn:
    raise ValueError(
        "a loader from prepare() is sharded already, and cannot be rebuilt with another sampler, "
        "as some trainers try to do. Give the trainer the original loader"
    )


class ShardedSampler(Sharding):
    """Wraps a loader's batch sampler, or its sampler if it has none, to yield this rank's share."""

    def __init__(
        self, sampler: Any, dealer: Dealer | None = None, samples: int | None = None, **_: object
    ) -> None:
        if not isinstance(dealer, Dealer):
            refuse_rebuilding()
        self.sampler = sampler
        self._dealer = dealer
        self._samples_to_check = samples
        self.passes = 0  # that have been started
        self.on_order: Callable[[list[Any]], object] | None = None  # for the next pass alone

    def __getattr__(self, name: str) -> Any:
        if name not in ("batch_size", "drop_last", "set_epoch"):
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __iter__(self) -> Iterator[Any]:
        self.passes += 1
        if has_plain_batches(self.sampler):
            yield from self._dealer.deal(self._agreed(self.sampler.sampler, self._samples()))
        else:
            for (batch,) in self._dealer.deal(self._agreed(self.sampler, self.sampler)):
                yield batch

    def __len__(self) -> int:
        return self._dealer.steps(self.count_units())

    def count_units(self) -> int:
        """Raises TypeError if the sampler has no length."""
        if not has_plain_batches(self.sampler):
            return len(self.sampler)
        count = len(self.sampler.sampler)
        return count - (count % self.sampler.batch_size if self.sampler.drop_last else 0)

    def _samples(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.sampler)

    def _agreed(self, source: object, units: Iterable[Any]) -> Iterable[Any]:
        on_order, self.on_order = self.on_order, None
        if self._dealer.size == 1 or (type(source) is SequentialSampler and on_order is None):
            return units
        samples, self._samples_to_check = self._samples_to_check, None

        def check(own: list[Any], agreed: list[Any]) -> None:
            if samples and not is_stock(source):
                check_not_sharded_by_hand(own, agreed, samples)
            if on_order is not None:
                on_order(agreed)

        # A sampler that saves its own position must not be read ahead of the loop.
        at_once = self._dealer.round_size if hasattr(source, "state_dict") else _UNITS_AT_ONCE
        return first_ranks_order(units, at_once, check)
