"""Compares tensors that should be the same on every rank, and sends only those that are not."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from roundel import _core
from roundel._objects import allgather_object, gather_bytes
from roundel._process_sets import ProcessSet, global_process_set, id_of, members_of
from roundel.torch._checksum import checksums_of
from roundel.torch._framework import FRAMEWORK
from roundel.torch._state import NamedTensors, broadcast_named

_ROUNDINGS = 64  # in units of epsilon: about four times what 256 steps accumulate by rounding

# Decides whether to overwrite a tensor with the root's. It gets the root's tensor, and the largest
# difference from it.
Mends = Callable[[torch.Tensor, float], bool]


@dataclass(frozen=True, order=True)
class Difference:
    """A tensor on one rank that differs from the root's."""

    is_mended: bool  # the first field, so that uncorrected differences sort first
    place: int
    rank: int
    label: str
    root: int
    gap: float

    def __str__(self) -> str:
        return (
            f"'{self.label}' on rank {self.rank} differs from rank {self.root}'s by up to "
            f"{self.gap:.3g}"
        )


def check_replicas(
    model: torch.nn.Module, *, buffers: bool = False, process_set: ProcessSet = global_process_set
) -> None:
    """Check that every rank has the same weights, and raise on all ranks if not.

    Every rank must call it. It compares checksums, and sends only the tensors that differ.

    Args:
        model: This rank's copy of the model.
        buffers: Compare the buffers too, such as batch norm's running statistics.
        process_set: The ranks to compare.

    Raises:
        CollectiveError: The ranks differ. The message names the first tensor that does.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    named = [*model.named_parameters(), *(model.named_buffers() if buffers else ())]
    difference = first_difference(named, "check_replicas", process_set, lambda *_: False)
    if difference is not None:
        raise _core.CollectiveError(
            f"the ranks' models are not the same: {difference}. To make them equal, call "
            "broadcast_parameters(model.state_dict(), root_rank=0)"
        )


def first_difference(
    named: NamedTensors, name: str, process_set: ProcessSet, mends: Mends
) -> Difference | None:
    """Compare tensors across ranks, and return the first difference. It is collective.

    Every rank gets the same result. The root is the lowest member that has not called join().
    """
    root, suspects = _compare_checksums(named, name, process_set)
    if not suspects:
        return None
    rank, found = _core.placement().rank, []
    # A bucket at a time, so that the copies take little memory.
    sizes = [named[place][1].nbytes for place in suspects]
    for bucket in _core.cut_into_buckets(sizes, _core.bucket_size(), None):
        places = [suspects[at] for at in bucket]
        copies = [
            (label, tensor.detach() if rank == root else torch.empty_like(tensor))
            for label, tensor in map(named.__getitem__, places)
        ]
        broadcast_named(copies, root, name, id_of(process_set))
        for place, (label, roots) in zip(places, copies, strict=True):
            own = named[place][1].detach()
            if rank != root and (gap := _gap(own, roots)):
                if is_mended := mends(roots, gap):
                    own.copy_(roots)
                found.append(Difference(is_mended, place, rank, label, root, gap))
    firsts = allgather_object(min(found, default=None), name, process_set)
    return min(filter(None, firsts), default=None)


def is_rounding(weight: torch.Tensor, gap: float) -> bool:
    """Whether `gap` is small enough to come from hosts that round differently.

    Hosts with different CPUs or thread counts can differ in the last bits of a gradient's norm.
    """
    if not (weight.is_floating_point() or weight.is_complex()):
        return False
    # In a half type, a whole update can be as small as a rounding.
    eps = min(torch.finfo(weight.dtype).eps, torch.finfo(torch.float32).eps)
    return gap <= _ROUNDINGS * eps * float(weight.abs().max())


def _compare_checksums(
    named: NamedTensors, name: str, process_set: ProcessSet
) -> tuple[int, list[int]]:
    """Return the root, and the indices of the tensors whose checksums differ between ranks.

    If none differ, each rank sends only 16 bytes.
    """
    for _, tensor in named:
        FRAMEWORK.writable(tensor, False)  # which refuses what could not be sent
    own = checksums_of([tensor for _, tensor in named])
    digest = hashlib.blake2b(b"".join(own), digest_size=16).digest()
    digests = zip(members_of(process_set), gather_bytes(digest, name, process_set), strict=True)
    at_work = {rank: bytes(one) for rank, one in digests if one}
    root = min(at_work)
    if len(set(at_work.values())) == 1:
        return root, []
    every = [one for one in allgather_object(own, name, process_set) if one is not None]
    if len(counts := {len(one) for one in every}) > 1:
        raise _core.CollectiveError(
            f"the ranks have different numbers of tensors in '{name}': some have {min(counts)} and "
            f"others {max(counts)}. Make sure that every rank builds the same model"
        )
    return root, [at for at, sums in enumerate(zip(*every, strict=True)) if len(set(sums)) > 1]


def _gap(one: torch.Tensor, other: torch.Tensor) -> float:
    """The largest difference. NaN equals NaN, and is infinitely far from a number."""
    if torch.equal(one, other):
        return 0.0
    differs = (one != other) & ~(one.isnan() & other.isnan())
    wide = torch.promote_types(one.dtype, torch.float64)
    gaps = (one[differs].to(wide) - other[differs].to(wide)).abs().nan_to_num(math.inf, math.inf)
    return float(gaps.max()) if len(gaps) else 0.0
