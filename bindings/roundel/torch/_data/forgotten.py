"""Warns a job whose ranks all compute the same gradient, from a loader that shards nothing."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from roundel import _callers, _session
from roundel._compat.torch import IteratorState, LoaderIterator, batches_yielded, never_compiled
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, group_rank_in
from roundel.torch._data.fingerprint import Fingerprint
from roundel.torch._instances import instances_of

_STEP = 2  # the step at which to check: by then the loop is more than a peek at the data


@dataclass
class _Sighting:
    """One rank's loop, over a loader that shards nothing."""

    samples: int
    gradient: list[complex]  # some of its own, before the reduction
    digest: bytes  # of the data set


class SamplerCheck:
    """Compares a sample of each rank's unreduced gradient, once, after the second step."""

    def __init__(self, params: list[torch.Tensor], process_set: ProcessSet) -> None:
        self._process_set = process_set
        self._passes = 0
        self._gradient: torch.Tensor | None = None
        # A bias's gradient may be the same for different batches, as under an L1 loss.
        trained = [param for param in params if param.requires_grad]
        last = max(reversed(trained), key=lambda param: param.ndim > 1, default=None)
        self._hook = None if last is None else last.register_hook(self._note)

    def after_step(self, steps: int) -> bool:
        """Run the check if it is due, and return whether it is over. It is collective.

        A rank that was in join() may have skipped the step of the check.
        """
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
        in_use = [one for one in instances_of(LoaderIterator) if batches_yielded(one) >= _STEP]
        # A loop that takes more batches than it trains on may be leaving them to other ranks.
        if len(in_use) != 1 or batches_yielded(in_use[0]) > self._passes or self._gradient is None:
            return None
        iterator = IteratorState.of(in_use[0])
        if not _reads_all(iterator):
            return None
        # No sample is read, since that may open a file which the workers would then share.
        digest = Fingerprint(iterator.dataset).of_all()
        return _Sighting(len(iterator.dataset), self._gradient.tolist(), digest)


def _reads_all(iterator: IteratorState) -> bool:
    batches = iterator.index_sampler
    batches = getattr(batches, "_wrapped", batches)  # Checkpoint's stand-in
    sampler: Any = batches.sampler if type(batches) is BatchSampler else batches
    if type(sampler) not in (RandomSampler, SequentialSampler):
        return False
    return sampler.data_source is iterator.dataset and len(sampler) == len(iterator.dataset)


def _read_the_same_data(sightings: list[Any]) -> bool:
    """Whether all ranks have both the same data set and the same gradient.

    Equal gradients alone prove nothing: a GAN's generator may get the same noise on every rank.
    """
    first = sightings[0]
    if any(one is None for one in sightings) or not any(first.gradient):
        return False
    return all(
        (one.samples, one.digest) == (first.samples, first.digest)
        and _are_close(one.gradient, first.gradient)
        for one in sightings
    )


def _are_close(one: list[complex], other: list[complex]) -> bool:
    """GPUs do not repeat a sum to the last bit."""
    if len(one) != len(other):
        return False
    bound = 1e-5 * max(map(abs, other))
    return all(abs(a - b) <= bound for a, b in zip(one, other, strict=True))


def _warn(ranks: int, samples: int) -> None:
    _callers.warn(
        f"all {ranks} ranks read the whole data set of {samples} samples, through a DataLoader "
        "that does not shard it, so an epoch takes as long as it would on one rank. Give each rank "
        "its own part, with `loader = hvd.prepare(loader)` or a "
        "torch.utils.data.DistributedSampler."
    )
