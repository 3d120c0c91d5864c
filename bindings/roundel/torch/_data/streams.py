"""Loaders that have no indices to share out."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from roundel import _core
from roundel._basics import Sum
from roundel.torch._data.dealing import Dealer
from roundel.torch._data.fingerprint import Fingerprint
from roundel.torch._data.randomness import OtherRandomness, shared_randomness
from roundel.torch._data.sameness import first_rank_unlike_0

_END = object()


class _Round(NamedTuple):
    batches: list[Any]  # this rank's, if it has one
    units: int
    digest: bytes | None  # of the first, second, fourth and so on that a worker reads


class _Collate:
    """Picks this rank's samples from a round before they are collated. It runs in the workers."""

    def __init__(self, loader: DataLoader[Any], dealer: Dealer, shared: OtherRandomness) -> None:
        self._collate = loader.collate_fn
        self._makes_batches = loader.batch_sampler is not None
        self._multiple = dealer.batch_size if loader.drop_last else 1
        self._dealer = dealer
        self._rounds = 0
        # Ranks collate different samples, so draws for that would put their streams out of step.
        self._aside = None if loader.num_workers else shared

    def __call__(self, units: list[Any]) -> _Round:
        self._rounds += 1
        is_checked = self._rounds.bit_count() == 1
        digest = Fingerprint(units).of_rows(len(units)) if is_checked else None
        share = self._dealer.share_of(units[: len(units) - len(units) % self._multiple])
        if not share:
            return _Round([], len(units), digest)
        if self._aside is None:
            self._aside = OtherRandomness(hash((torch.initial_seed(), self._dealer.rank)))
        with self._aside:
            batch = self._collate(share if self._makes_batches else share[0])
        return _Round([batch], len(units), digest)


class SharedStream:
    """Every rank reads all of an iterable data set, with the same random numbers."""

    def __init__(self, loader: DataLoader[Any], dealer: Dealer) -> None:
        self._dealer = dealer
        self._original = copy.copy(loader)
        self._rounds = copy.copy(loader)
        vars(self._rounds).update(
            batch_sampler=BatchSampler(loader.sampler, dealer.round_size, False),
            drop_last=False,
            generator=None,
            in_order=True,
        )

    def begin_pass(self) -> Iterator[Any]:
        """Collective."""
        randomness = shared_randomness(self._original.generator)
        self._rounds.collate_fn = _Collate(self._original, self._dealer, randomness)
        with randomness:
            rounds = iter(self._rounds)

        def read() -> Any:
            with randomness:
                return next(rounds, _END)

        return self._batches(iter(read, _END))

    def _batches(self, rounds: Iterator[_Round]) -> Iterator[Any]:
        ahead: list[_Round] = []
        for one in rounds:  # a worker may run out before it has a sample for each rank
            ahead.append(one)
            if sum(one.units for one in ahead) >= self._dealer.round_size:
                break
        _check_same_stream(ahead)
        self._dealer.check_enough(sum(one.units for one in ahead), "item(s)")
        while ahead:
            yield from ahead.pop(0).batches
        for one in rounds:
            if one.digest and self._dealer.is_training:  # in evaluation, ranks are not in step
                _check_same_stream([one])
            yield from one.batches


def _check_same_stream(rounds: list[_Round]) -> None:
    own = [(one.units, one.digest) for one in rounds]
    if other := first_rank_unlike_0(own, "the samples of a prepared loader"):
        raise ValueError(
            f"the iterable data set gives ranks 0 and {other} different samples, so it cannot be "
            'shared out. If it gives each rank its own already, prepare it with split="own". If it '
            "has a random generator of its own, seed that alike on all ranks"
        )


def in_step(start: Callable[[], Iterator[Any]], drops_last: bool) -> Iterator[Any]:
    """As many batches on each rank as the longest has, or with `drops_last` the shortest."""

    def batches(source: Iterator[Any]) -> Iterator[Any]:
        size, has_ended = _core.placement().size, False
        for step in itertools.count():
            batch = next(source, _END)
            has_ended = has_ended or batch is _END
            ended, lacking = _count_ranks(has_ended, batch is _END)
            if step == 0 and ended:
                raise ValueError(
                    f"the loader is empty on {ended} of {size} ranks, and each needs a batch to "
                    "train; use fewer ranks, or share the data out more evenly"
                )
            if ended == size or (ended and drops_last):
                return
            if lacking:
                if batch is _END:
                    source = start()
                    batch = next(source, _END)
                if any(_count_ranks(batch is _END)):  # its data can be read only once
                    return
            yield batch

    return batches(start())


def _count_ranks(*flags: bool) -> list[int]:
    counts = np.array(flags, np.int32)
    _core.allreduce([counts], Sum, "the end of a prepared loader", process_set=0).wait()
    return list(map(int, counts))
