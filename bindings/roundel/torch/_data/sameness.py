"""Checks that ranks hold the same data, without which their shares would not add up to it.

Ranks load a few samples and compare those, because a data set's attributes say little about its
samples, and may be gigabytes.
"""

import cmath
import contextlib
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from roundel import _basics
from roundel._objects import allgather_object, broadcast_object
from roundel.torch._data import randomness
from roundel.torch._data.fingerprint import Fingerprint, digest_of
from roundel.torch._data.samplers import generators_of, length_of, samplers_of, shard_count
from roundel.torch._data.workers import Seeded

_ADVICE = (
    'If each rank already has its own part of the data, pass split="own". If the data is random, '
    "or comes from random_split() or similar, use the same seed on all ranks, or one rank will "
    "train on samples that another holds out. Once training has begun, ranks draw different random "
    "numbers, so create such data inside `with hvd.same_randomness():`"
)
_SAMPLES = 4  # that are loaded to compare them
_REPEATS = 12  # loads of a sample that differs, to rule out random transforms


def first_rank_unlike_0(value: object, name: str) -> int | None:
    """Return the first rank whose value differs from rank 0's, if any. It is collective.

    Ranks that have called join() are ignored.
    """
    every = allgather_object([value], name)
    return next(
        (rank for rank, one in enumerate(every) if one and every[0] not in (one, None)), None
    )


def check_same_data(loader: DataLoader[Any]) -> bool:
    """Raise unless a map-style loader has the same data on all ranks. It is collective.

    Returns whether it could load samples to compare.
    """
    if other := first_rank_unlike_0(length_of(loader.sampler), "the length of a prepared loader"):
        raise ValueError(f"ranks 0 and {other} have data of different lengths. {_ADVICE}")
    selections = [digest_of(sorted(map(str, _indices_of(one)))) for one in samplers_of(loader)]
    if other := first_rank_unlike_0(selections, "the indices of a prepared loader"):
        raise ValueError(f"ranks 0 and {other} have picked different samples. {_ADVICE}")
    return check_same_dataset(loader)


def check_same_dataset(loader: DataLoader[Any]) -> bool:
    """Like check_same_data(), but it checks only the data set and not the sampler."""
    dataset = loader.dataset
    length = length_of(dataset)
    if other := first_rank_unlike_0(length, "the length of a data set"):
        raise ValueError(f"ranks 0 and {other} have data of different lengths. {_ADVICE}")
    picked = digest_of(_listed(dataset.indices)) if isinstance(dataset, Subset) else None
    if other := first_rank_unlike_0(picked, "the indices of a data set"):
        raise ValueError(f"ranks 0 and {other} have picked different samples. {_ADVICE}")
    return check_same_samples(loader, range(length or 0))


def check_same_samples(loader: DataLoader[Any], order: Sequence[Any]) -> bool:
    """Load a few indices of `order` on every rank, and raise if they differ. It is collective.

    All ranks use the same global random numbers, but a transform may have a generator of its own.
    So a difference counts only in a value that stays the same on both ranks over repeated loads.
    """
    if _basics.size() == 1 or not order:
        return _basics.size() == 1
    units = [order[at] for at in sorted({*np.linspace(0, len(order) - 1, _SAMPLES, dtype=int)})]
    if loader.batch_sampler is not None:
        units = [indices_in(unit)[0] if isinstance(unit, list) else unit for unit in units]
    for repeats in 1, _REPEATS:
        own = _steady_values(loader, units, repeats)
        firsts = broadcast_object(own, 0, "the samples of a prepared loader")
        is_known = own is not None and firsts is not None
        pairs = zip(own or (), firsts or (), strict=False)
        verdict = any(any(map(_differ, *pair)) for pair in pairs) if is_known else None
        verdicts = allgather_object(verdict, "the samples of a prepared loader")
        if not any(verdicts):
            return None not in verdicts
    raise ValueError(
        f"ranks 0 and {verdicts.index(True)} load different samples for the same indices, so "
        f"dividing the indices among the ranks would leave most of the data unused. {_ADVICE}"
    )


def check_not_sharded_by_hand(own: Sequence[Any], first_ranks: Sequence[Any], samples: int) -> None:
    """Raise if a sampler already gives the ranks disjoint samples. It is collective."""
    ours, theirs = _flat(own), _flat(first_ranks)
    is_partition = abs(len(ours) * _basics.size() - samples) < _basics.size()
    chance = math.exp(len(ours) * math.log1p(-min(len(theirs) / samples, 0.999)))
    is_sharded = bool(ours) and ours.isdisjoint(theirs) and (is_partition or chance < 1e-6)
    if any(allgather_object(is_sharded, "the order of a prepared loader")):
        raise ValueError(
            "this sampler gives each rank different samples already. prepare() would divide rank "
            "0's samples among all ranks, and leave the rest unused. Prepare the loader with "
            'split="own"'
        )


def check_sharding_samplers(loader: DataLoader[Any]) -> None:
    """Raise if the shards of a DistributedSampler do not cover the data once. It is collective."""
    size = _basics.size()
    for sampler in samplers_of(loader):
        if shard_count(sampler) == 1:
            continue
        own = shard_count(sampler), getattr(sampler, "rank", None), getattr(sampler, "seed", None)
        plain = [int(one) if isinstance(one, numbers.Integral) else None for one in own]
        counts, ranks, seeds = zip(*allgather_object(plain, "the shards of a sampler"), strict=True)
        is_shuffled = isinstance(sampler, torch.utils.data.DistributedSampler) and sampler.shuffle
        if set(counts) != {size}:
            fault = f"was made for {next(one for one in counts if one != size)} ranks"
        elif None not in ranks and len(set(ranks)) < size:
            fault = f"was given the ranks {list(ranks)}"
        elif is_shuffled and len(set(seeds)) > 1:
            fault = f"was given the seeds {list(seeds)}"
        else:
            continue
        raise ValueError(
            f"this {type(sampler).__name__} {fault}, so the {size} rank(s) of this job would not "
            "cover each sample exactly once. Remove the sampler, since prepare() shards the data, "
            "or create it with hvd.size(), hvd.rank() and the same seed on every rank"
        )


def indices_in(batch: Any) -> list[Any]:
    batch = _listed(batch)
    return list(map(_listed, batch)) if isinstance(batch, list) else [batch]


def _steady_values(loader: DataLoader[Any], units: list[Any], repeats: int) -> list[Any] | None:
    """Some values of each sample, with None for each that varies. None if they do not load."""
    own = generators_of([loader.dataset])
    states = list(map(randomness.state_of, own))
    # The indices may be of another kind, or the data not ready yet. If not, the pass will raise.
    with contextlib.suppress(Exception):
        try:
            loaded = _load(loader, units * repeats)
        finally:
            for generator, state in zip(own, states, strict=True):
                randomness.set_state(generator, state)
        return [
            [
                values[0] if values.count(values[0]) == repeats else None
                for values in zip(*loaded[at :: len(units)], strict=False)
            ]
            for at in range(len(units))
        ]
    return None


def _load(loader: DataLoader[Any], units: list[Any]) -> list[list[Any]]:
    """Load samples, in a worker if the loader has any: workers would share a file opened here."""
    seeds = randomness.mixed(0)
    in_worker = loader.num_workers > 0

    def order() -> Any:
        for unit in units:
            indices = unit if loader.batch_sampler is None else [unit]
            randomness.seed_generators(seeds)
            yield Seeded(indices, seeds) if in_worker else indices

    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    options: dict[str, Any] = {slot: order(), "batch_size": None if slot == "sampler" else 1}
    probe = DataLoader(
        loader.dataset,
        num_workers=int(in_worker),
        collate_fn=_values_of,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        **options,
    )
    with randomness.OtherRandomness(seeds):
        return list(probe)


def _values_of(sample: Any) -> list[object]:
    return Fingerprint(sample).values()


def _differ(one: Any, other: Any) -> bool:
    """Whether two values differ by more than the rounding of different CPUs."""
    if isinstance(one, float | complex) and isinstance(other, float | complex):
        is_close = cmath.isclose(one, other, rel_tol=1e-5, abs_tol=1e-6)
        return not (is_close or cmath.isnan(one) or cmath.isnan(other))
    return one is not None and other is not None and bool(one != other)


def _indices_of(sampler: object) -> Sequence[object]:
    """Return a sampler's indices if they can be read without drawing from it, or else nothing."""
    indices = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if not isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor):
        return ()
    return [*_flat(_listed(indices))]


def _listed(indices: Any) -> Any:
    return indices.tolist() if hasattr(indices, "tolist") else indices


def _flat(units: Sequence[Any]) -> set[str]:
    return {str(index) for unit in units for index in indices_in(unit)}
