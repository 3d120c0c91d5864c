"""A map-style loader's indices: every rank takes its share of the order that rank 0 draws."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from roundel import _basics
from roundel._objects import broadcast_object
from roundel.torch._data.dealing import Dealer
from roundel.torch._data.sameness import warn_if_disjoint

_UNITS_AT_ONCE = 1 << 16  # since a sampler may have no end


def first_ranks_order(
    units: Iterable[Any], at_once: int = _UNITS_AT_ONCE, samples: int | None = None
) -> Iterator[Any]:
    """Collective. Every rank draws, so that generators which were seeded alike stay so.

    Given the number of `samples`, it looks out for a sampler that shards by hand.
    """
    remaining = iter(units)
    while True:
        own = [_compact(unit) for unit in itertools.islice(remaining, at_once)]
        agreed = broadcast_object(own, 0, "the order of a prepared loader")
        if samples and _basics.rank() == 1:
            warn_if_disjoint(own, agreed, samples)
        samples = None
        yield from agreed
        if len(agreed) < at_once:
            return


def _compact(unit: Any) -> Any:
    """A view of a tensor would be pickled with all of its base, and a list may be used again."""
    if type(unit) is list:
        return [index if type(index) is int else _compact(index) for index in unit]
    if type(unit) is not int and isinstance(unit, torch.Tensor):
        return unit.clone() if unit.ndim else unit.item()
    return unit


def has_plain_batches(index_sampler: object) -> bool:
    """Whether they mean nothing in themselves, and so may be cut anew."""
    return type(index_sampler) is BatchSampler


def refuse_rebuilding() -> NoReturn:
    raise ValueError(
        "a loader from prepare() is sharded already, and cannot be made again with another "
        "sampler, as Lightning does; pass the loader that it came from"
    )


class ShardedSampler:
    """In the place of a loader's batch sampler, or of its sampler if it makes no batches."""

    def __init__(
        self, sampler: Any, dealer: Dealer | None = None, samples: int | None = None, **_: object
    ) -> None:
        if not isinstance(dealer, Dealer):
            refuse_rebuilding()
        self.sampler = sampler
        self._dealer = dealer
        self._samples_to_check = samples

    def __getattr__(self, name: str) -> Any:
        if name not in ("batch_size", "drop_last", "set_epoch"):
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __iter__(self) -> Iterator[Any]:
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
        if self._dealer.size == 1 or type(source) is SequentialSampler:
            return units
        if hasattr(source, "state_dict"):  # which must not run ahead of the loop
            return first_ranks_order(units, self._dealer.round_size)
        samples, self._samples_to_check = self._samples_to_check, None
        return first_ranks_order(units, samples=samples)
