"""Keeps calls that use the same memory in order, as PyTorch's NCCL group does on its one stream.

The runtime fuses and reorders the operations that are ready together. So a call first waits for any
earlier one that shares memory with it.
"""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

Call = TypeVar("Call")


class Extent(NamedTuple):
    """Addresses that a tensor may occupy."""

    storage: int
    start: int
    end: int


def extents_of(arguments: Iterable[object]) -> Iterator[Extent]:
    """Yield the extents of the dense tensors among the arguments, which may be in lists."""
    for one in arguments:
        if isinstance(one, list | tuple):
            yield from extents_of(one)
        elif isinstance(one, Tensor) and one.layout is torch.strided and (count := one.numel()):
            last = count - 1
            if not one.is_contiguous():
                steps = zip(one.shape, one.stride(), strict=True)
                last = sum((size - 1) * step for size, step in steps)
            start, element = one.data_ptr(), one.element_size()
            yield Extent(
                start - int(one.storage_offset()) * element, start, start + (last + 1) * element
            )


class MemoryInUse(Generic[Call]):
    """Records which calls in flight use which memory."""

    def __init__(self) -> None:
        self.by_call: dict[Call, list[Extent]] = {}
        self._by_storage: dict[int, dict[Call, None]] = {}

    def add(self, call: Call, extents: list[Extent]) -> None:
        self.by_call.setdefault(call, []).extend(extents)
        for extent in extents:
            self._by_storage.setdefault(extent.storage, {})[call] = None

    def discard(self, call: Call) -> None:
        for storage in {extent.storage for extent in self.by_call.pop(call, ())}:
            del self._by_storage[storage][call]
            if not self._by_storage[storage]:
                del self._by_storage[storage]

    def users_of(self, extents: list[Extent]) -> list[Call]:
        return [
            call
            for new in extents
            for call in self._by_storage.get(new.storage, ())
            if any(old.start < new.end and new.start < old.end for old in self.by_call[call])
        ]
