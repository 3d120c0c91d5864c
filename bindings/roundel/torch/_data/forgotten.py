"""Warns a job in which every rank reads the whole data set. It stays silent when unsure."""

import contextlib
import gc
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, Subset

from roundel import _callers, _session
from roundel._compat.torch import LOADER_ITERATORS, IteratorState, batches_yielded, never_compiled
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, group_rank_in
from roundel.torch._data.fingerprint import Fingerprint
from roundel.torch._data.loop_source import loop_divides_by_rank

_STEP = 2  # by which a loop has got further than a peek at the data
_ABOUT_RANK = re.compile("rank|shard|world", re.IGNORECASE)


@dataclass
class _Sighting:
    """One rank's loop, over a loader that shards nothing."""

    samples: int
    batches: int
    gradient: list[complex]  # some of its own, before the reduction
    seed: int | None  # of the order, if it is shuffled
    digest: bytes  # of the data set
    shows_samples: bool  # whether the digest covers something of each


class SamplerCheck:
    """Its hook is called by autograd, and `after_step` between passes."""

    def __init__(self, params: list[torch.Tensor], process_set: ProcessSet) -> None:
        self._process_set = process_set
        self._passes = 0
        self._gradient: torch.Tensor | None = None
        # A bias's gradient may be the same for different batches, as under an L1 loss.
        trained = [param for param in params if param.requires_grad]
        last = max(reversed(trained), key=lambda param: param.ndim > 1, default=None)
        self._hook = None if last is None else last.register_hook(self._note)

    def after_step(self, steps: int) -> bool:
        """Collective. Returns whether it has finished; `join()` may take it past its step."""
        if steps < _STEP:
            return False
        if self._hook is not None:
            self._hook.remove()
        if steps == _STEP:
            sighting = None
            with contextlib.suppress(Exception):  # the program's objects may do anything
                sighting = self._look()
            sightings = allgather_object(sighting, "the loaders", self._process_set)
            warnings_given = _session.current.warnings_given
            if _read_the_same_data(sightings) and "forgotten sampler" not in warnings_given:
                warnings_given.add("forgotten sampler")
                if group_rank_in(self._process_set) == 0:
                    _warn(len(sightings), sightings[0].samples)
        return True

    @never_compiled
    def _note(self, gradient: torch.Tensor | None) -> None:
        self._passes += 1
        if gradient is not None and gradient.layout is torch.strided:
            flat = gradient.detach().reshape(-1)
            self._gradient = flat[:: len(flat) // 256 | 1].clone()

    def _look(self) -> _Sighting | None:
        live: list[Any] = [
            one for one in gc.get_referrers(*LOADER_ITERATORS) if type(one) in LOADER_ITERATORS
        ]
        in_use = [one for one in live if batches_yielded(one) >= _STEP]
        # A loop that takes more batches than it trains on may be leaving them to other ranks.
        if len(in_use) != 1 or batches_yielded(in_use[0]) > self._passes:
            return None
        iterator = IteratorState.of(in_use[0])
        sampler = _plain_sampler_of(iterator)
        inner = iterator.dataset
        while isinstance(inner, Subset):
            inner = inner.dataset
        if sampler is None or _asks_for_rank(inner) or loop_divides_by_rank():
            return None
        seed = None
        if type(sampler) is RandomSampler:
            generator = sampler.generator
            seed = iterator.base_seed if generator is None else generator.initial_seed()
        gradient = [] if self._gradient is None else self._gradient.tolist()
        # No sample is read, since that may open a file which the workers would then share.
        fingerprint = Fingerprint(iterator.dataset)
        data = fingerprint.of_all(), fingerprint.of_rows(len(inner)) is not None
        return _Sighting(len(sampler), batches_yielded(in_use[0]), gradient, seed, *data)


def _plain_sampler_of(iterator: IteratorState) -> RandomSampler | SequentialSampler | None:
    batches = iterator.index_sampler
    batches = getattr(batches, "_wrapped", batches)  # Checkpoint's stand-in
    sampler: Any = batches.sampler if type(batches) is BatchSampler else batches
    if type(sampler) not in (RandomSampler, SequentialSampler):
        return None
    is_whole = sampler.data_source is iterator.dataset and len(sampler) == len(iterator.dataset)
    return sampler if is_whole else None


def _asks_for_rank(dataset: Any) -> bool:
    code = getattr(type(dataset).__getitem__, "__code__", None)
    return bool(code and _ABOUT_RANK.search(" ".join(code.co_names + code.co_freevars)))


def _read_the_same_data(sightings: list[Any]) -> bool:
    first = sightings[0]
    if any(one is None for one in sightings):
        return False
    if len({(one.samples, one.batches, one.digest) for one in sightings}) > 1:
        return False
    if any(first.gradient) and all(_are_close(one.gradient, first.gradient) for one in sightings):
        return True
    # Ranks with one order could each be taking a slice of every batch. With many, they cannot.
    has_many_orders = len({one.seed for one in sightings}) == len(sightings)
    return has_many_orders and first.shows_samples


def _are_close(one: list[complex], other: list[complex]) -> bool:
    """GPUs do not repeat a sum to the last bit."""
    if len(one) != len(other):
        return False
    bound = 1e-5 * max(map(abs, other))
    return all(abs(a - b) <= bound for a, b in zip(one, other, strict=True))


def _warn(ranks: int, samples: int) -> None:
    _callers.warn(
        f"all {ranks} ranks read the whole data set of {samples} samples, through a DataLoader "
        "that does not shard it, so an epoch takes as long as on one. Give each its own part, with "
        "`loader = hvd.prepare(loader)` or a torch.utils.data.DistributedSampler."
    )
