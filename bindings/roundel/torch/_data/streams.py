"""An iterable data set that every rank reads in full, and of which each collates its share."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader

from roundel.torch._data.dealing import Dealer
from roundel.torch._data.fingerprint import Fingerprint
from roundel.torch._data.in_step import naming_a_skip
from roundel.torch._data.randomness import ON_CPU, OtherRandomness, mixed
from roundel.torch._data.sameness import first_rank_unlike_0
from roundel.torch._data.samplers import overriding


class _Round(NamedTuple):
    """What one rank keeps of a global batch, which has the samples of all ranks for one step."""

    batches: list[Any]  # this rank's, if it has one
    own_units: int
    units: int
    digest: bytes | None  # only for a worker's rounds 1, 2, 4 and so on


class _Collate:
    """Picks this rank's samples from a round before they are collated. It runs in the workers."""

    def __init__(self, loader: DataLoader[Any], dealer: Dealer, shared: OtherRandomness) -> None:
        self._collate = loader.collate_fn
        self._makes_batches = loader.batch_sampler is not None
        self._multiple = dealer.batch_size if loader.drop_last else 1
        self._dealer = dealer
        self._rounds = 0
        # Ranks collate different samples, so draws for that would put their streams out of step.
        self._aside = shared
        self._is_in_worker = loader.num_workers > 0
        self._worker_seed: int | None = None

    def __call__(self, units: list[Any]) -> _Round:
        self._rounds += 1
        is_checked = self._rounds.bit_count() == 1
        digest = Fingerprint(units).of_rows(len(units)) if is_checked else None
        share = self._dealer.share_of(units[: len(units) - len(units) % self._multiple])
        if not share:
            return _Round([], 0, len(units), digest)
        if self._is_in_worker and self._worker_seed != torch.initial_seed():
            self._worker_seed = torch.initial_seed()
            self._aside = OtherRandomness(mixed(self._worker_seed, self._dealer.rank))
        with self._aside:
            batch = self._collate(share if self._makes_batches else share[0])
        return _Round([batch], len(share), len(units), digest)


def shared(
    loader: DataLoader[Any],
    start: Callable[[], Iterator[Any]],
    dealer: Dealer,
    seed: int,
    is_mid_way: bool,
    places: list[list[Any]] | None,
) -> Iterator[Any]:
    """Yield this rank's batches of a stream that every rank reads in full. It is collective.

    The positions of its samples in the stream are appended to `places`.
    """
    randomness = OtherRandomness(dict.fromkeys(ON_CPU, seed))
    settings = {
        "batch_sampler": BatchSampler(loader.sampler, dealer.round_size, False),
        "collate_fn": _Collate(loader, dealer, randomness),
        "drop_last": False,
        "generator": None,
    }
    with overriding(loader, settings), randomness:
        source = start()
    rounds = _checked(randomness.around_each(source), dealer, is_mid_way)
    for number, one in enumerate(rounds):
        if places is not None and one.batches:
            places.append([(number, dealer.rank, at) for at in range(one.own_units)])
        yield from one.batches


def _checked(rounds: Iterator[_Round], dealer: Dealer, is_mid_way: bool) -> Iterator[_Round]:
    if not is_mid_way:
        ahead: list[_Round] = []
        for one in rounds:  # a worker may run out before it has a sample for each rank
            ahead.append(one)
            if sum(one.units for one in ahead) >= dealer.round_size:
                break
        _check_same_stream(ahead)
        dealer.check_enough(sum(one.units for one in ahead), "item(s)")
        while ahead:
            yield ahead.pop(0)
    for one in rounds:
        if one.digest and dealer.is_training:  # in evaluation, ranks are not in step
            with naming_a_skip():
                _check_same_stream([one])
        yield one


def _check_same_stream(rounds: list[_Round]) -> None:
    own = [(one.units, one.digest) for one in rounds]
    if other := first_rank_unlike_0(own, "the samples of a prepared loader"):
        raise ValueError(
            f"the iterable data set gives ranks 0 and {other} different samples, so prepare() "
            "cannot divide it among the ranks. If it already gives each rank its own part, prepare "
            'it with split="own". If it has a random generator of its own, give that the same seed '
            "on all ranks"
        )
