"""Checks that ranks hold the same data, without which their shares would not add up to it.

What is certain raises, and what is only likely warns.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from roundel import _basics, _callers
from roundel._objects import allgather_object
from roundel.torch._data.fingerprint import Fingerprint, digest_of
from roundel.torch._data.samplers import length_of, samplers_of

_ADVICE = (
    "If the data comes from random_split() or the like, seed that alike on all ranks, or one "
    'trains on what another holds out. If each rank has its own part already, pass split="own"'
)


def first_rank_unlike_0(value: object, name: str) -> int | None:
    """Collective. Ranks that have joined do not count."""
    every = allgather_object([value], name)
    return next(
        (rank for rank, one in enumerate(every) if one and every[0] not in (one, None)), None
    )


def check_same_data(loader: DataLoader[Any]) -> None:
    """Collective, for a map-style loader."""
    dataset, samplers = loader.dataset, samplers_of(loader)
    lengths = [length_of(one) for one in (dataset, loader.sampler)]
    if other := first_rank_unlike_0(lengths, "the length of a prepared loader"):
        raise ValueError(f"ranks 0 and {other} have data of different lengths. {_ADVICE}")
    selections = [digest_of(_listed(one.indices)) for one in _subsets_in(dataset)]
    selections += [digest_of(sorted(map(str, _indices_of(one)))) for one in samplers]
    if other := first_rank_unlike_0(selections, "the indices of a prepared loader"):
        raise ValueError(f"ranks 0 and {other} have picked different samples. {_ADVICE}")
    rows = Fingerprint(dataset).of_rows(lengths[0] or 0)
    if (other := first_rank_unlike_0(rows, "the data of a prepared loader")) and not _basics.rank():
        _callers.warn(
            f"ranks 0 and {other} seem to hold different data, and each will use only "
            f"1/{_basics.size()} of its own. {_ADVICE}."
        )


def warn_if_disjoint(own: Sequence[Any], first_ranks: Sequence[Any], samples: int) -> None:
    """Of a sampler that shards by hand."""
    ours, theirs = _flat(own), _flat(first_ranks)
    expected_in_common = len(ours) * len(theirs) / max(samples, 1)  # for random draws
    if expected_in_common > 20 and ours.isdisjoint(theirs):
        _callers.warn(
            "this sampler seems to give each rank its own part already, but all now share out rank "
            '0\'s, and the rest is never used. Prepare the loader with split="own".'
        )


def _subsets_in(dataset: object) -> list[Any]:
    """Also behind a wrapper, such as one that adds a transform."""
    found, seen = [dataset], {id(dataset)}
    for one in found:
        for part in getattr(one, "__dict__", {}).values():
            if isinstance(part, torch.utils.data.Dataset) and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return [one for one in found if isinstance(one, Subset)]


def _indices_of(sampler: object) -> Sequence[object]:
    """Where they can be had without drawing them."""
    indices = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if not isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor):
        return ()
    return [*_flat(_listed(indices))]


def _listed(indices: Any) -> Any:
    return indices.tolist() if hasattr(indices, "tolist") else indices


def _flat(units: Sequence[Any]) -> set[str]:
    batches = (unit if isinstance(unit, list) else [unit] for unit in map(_listed, units))
    return {str(_listed(index)) for batch in batches for index in batch}
