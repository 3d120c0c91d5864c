"""Loaders that have no indices to share out."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from roundel import _core
from roundel._basics import Sum
from roundel._objects import allgather_object
from roundel.torch._data.dealing import Dealer
from roundel.torch._data.fingerprint import Fingerprint
from roundel.torch._data.randomness import SharedRandomness

_END = object()


class _Round(NamedTuple):
    batches: list[Any]  # this rank's, if it has one
    units: int
    digest: bytes | None  # of the first that a worker reads


class _Collate:
    """Picks this rank's samples from a round before they are collated. It runs in the workers."""

    def __init__(self, loader: DataLoader[Any], dealer: Dealer) -> None:
        self._collate = loader.collate_fn
        self._makes_batches = loader.batch_sampler is not None
        self._multiple = dealer.batch_size if loader.drop_last else 1
        self._dealer = dealer
        self._is_first = True

    def __call__(self, units: list[Any]) -> _Round:
        digest = Fingerprint(units).digest if self._is_first else None
        self._is_first = False
        share = self._dealer.share_of(units[: len(units) - len(units) % self._multiple])
        if not share:
            return _Round([], len(units), digest)
        batch = self._collate(share if self._makes_batches else share[0])
        return _Round([batch], len(units), digest)


class SharedStream:
    """Every rank reads all of an iterable data set, with the same random numbers."""

    def __init__(self, loader: DataLoader[Any], dealer: Dealer) -> None:
        self._dealer = dealer
        self._generator = loader.generator
        self._rounds = copy.copy(loader)
        vars(self._rounds).update(
            batch_sampler=BatchSampler(loader.sampler, dealer.round_size, False),
            collate_fn=_Collate(loader, dealer),
            drop_last=False,
            generator=None,
        )

    def begin_pass(self) -> Iterator[Any]:
        """Collective."""
        randomness = SharedRandomness(self._generator)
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
        units = sum(one.units for one in ahead)
        _check_same_stream(units, ahead[0].digest if ahead else None)
        self._dealer.check_enough(units, "item(s)")
        for one in itertools.chain((ahead.pop(0) for _ in range(len(ahead))), rounds):
            yield from one.batches


def _check_same_stream(units: int, digest: bytes | None) -> None:
    starts = allgather_object((units, digest), "the start of a prepared loader")
    other = next((rank for rank, start in enumerate(starts) if start != starts[0]), None)
    if other is not None:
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
    _core.allreduce([counts], None, Sum, 1, 1, "the end of a prepared loader", 0, True).wait()
    return list(map(int, counts))
