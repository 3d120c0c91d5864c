"""Keeps the buffers of prepared models the same on all ranks. They travel with the gradients."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from roundel import _basics, _core, _session
from roundel._basics import Sum
from roundel._compat.torch import NormBase, buffers_of, foreach_copy, unsaved_buffers_of
from roundel._objects import allgather_object
from roundel.torch._framework import FRAMEWORK
from roundel.torch._state import NamedTensors, broadcast_named


class _Slot(NamedTuple):
    """Where a buffer is. The module may put another tensor there at any time."""

    label: str
    table: dict[str, torch.Tensor | None]
    key: str
    is_statistic: bool


class Buffers:
    """The buffers of all prepared models. There is one instance for each session.

    Every optimizer's step synchronises all of them, because it may have run another optimizer's
    model, as in a GAN. A model is dropped only when the ranks agree to, so it does not matter when
    each rank's garbage collector frees it.
    """

    def __init__(self) -> None:
        self.count = 0  # of the models that have ever been added
        self._models: dict[int, weakref.ref[nn.Module]] = {}
        self._slots: list[_Slot] = []

    def add(self, model: nn.Module) -> None:
        """Start synchronising a model's buffers. It is collective."""
        if all(known() is not model for known in self._models.values()):
            self.count += 1
            _session.current.carries_state = False
            self._models[self.count] = weakref.ref(model)
        self.refresh()

    def refresh(self) -> None:
        """List the buffers again, as layers and models come and go. It is collective."""
        if not self.count:
            return
        alive = {key: model for key, one in self._models.items() if (model := one()) is not None}
        everywhere = set(alive).intersection(*_present(allgather_object([*alive], "the models")))
        self._models = {key: self._models[key] for key in alive if key in everywhere}
        seen: set[nn.Module] = set()
        self._slots = [
            slot
            for key in self._models
            for prefix, module in alive[key].named_modules(seen)
            for slot in _slots_of(module, prefix)
        ]
        _session.current.has_buffers = bool(self._slots)

    def exchange(self, name: str, absent: list[int]) -> Iterator[_core.Work]:
        """Averages norm statistics, and sends the rest from the lowest rank that has not joined.

        The caller waits for each operation that it yields.
        """
        statistics, others = self._tensors()
        present = [rank for rank in range(_basics.size()) if rank not in absent]
        by_device = defaultdict(list)
        for _, tensor in statistics:
            by_device[tensor.is_cuda].append(tensor)
        # In float64, where sums of equal values are exact, so frozen layers stay as they are.
        totals = [torch.cat(tensors).double() for tensors in by_device.values()]
        works = [
            _core.allreduce([total], Sum, f"{name}.norm statistics {number}", 0)
            for number, total in enumerate(totals)
        ]
        if others:
            exported = [FRAMEWORK.writable(tensor, True) for _, tensor in others]
            labels = [label for label, _ in others]
            title = f"{name}.buffers (those with persistent=False may differ between ranks)"
            works.append(_core.broadcast(exported, present[0], title, 0, labels=labels))
        yield from works
        for tensors, total in zip(by_device.values(), totals, strict=True):
            foreach_copy(tensors, [*total.div_(len(present)).split(list(map(len, tensors)))])

    def copy_from(self, root: int) -> None:
        """Broadcast all buffers, for ranks that missed steps in join(). It is collective."""
        self.refresh()
        if self._slots:
            statistics, others = self._tensors()
            broadcast_named([*statistics, *others], root, "the buffers after join()", 0)

    def _tensors(self) -> tuple[NamedTensors, NamedTensors]:
        """Return the norm layers' statistics, and the other buffers.

        They are `.data` views, so that autograd does not see our writes to a saved buffer.
        """
        statistics, others, seen = [], [], set()
        carries_state = _session.current.carries_state
        for label, table, key, is_statistic in self._slots:
            tensor = table.get(key)
            if tensor is None or id(tensor) in seen or tensor.layout is not torch.strided:
                continue
            seen.add(id(tensor))
            if is_statistic:
                statistics.append((label, tensor.data))
            elif not carries_state or key == "num_batches_tracked":
                others.append((label, tensor.data))
        return statistics, others


def buffers() -> Buffers:
    return _session.current.part(Buffers)


def _slots_of(module: nn.Module, prefix: str) -> Iterator[_Slot]:
    table = buffers_of(module)
    for key in table:
        if key not in unsaved_buffers_of(module):
            is_statistic = isinstance(module, NormBase) and key in ("running_mean", "running_var")
            yield _Slot(f"{prefix}.{key}".lstrip("."), table, key, is_statistic)


def _present(lists: list[list[int] | None]) -> list[list[int]]:
    return [one for one in lists if one is not None]
