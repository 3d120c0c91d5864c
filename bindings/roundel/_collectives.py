"""The collectives, once for all frameworks.

Arguments are in Horovod's order. Those that Horovod puts after one that is absent here are
keyword-only, so that adding it will move none of them.
"""

import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Generic, Protocol, SupportsIndex, TypeVar, overload

from roundel import _core
from roundel._basics import Average, Sum
from roundel._handles import track
from roundel._process_sets import ProcessSet, global_process_set, id_of

T = TypeVar("T")


class Framework(Protocol[T]):
    """What the collectives need to know of a tensor type."""

    def readable(self, tensor: T, outlives_call: bool) -> object:
        """The tensor's values, in a form that `_core` imports."""

    def writable(self, tensor: T, outlives_call: bool) -> object:
        """The tensor's own memory, in a form that `_core` imports."""

    def empty_like(self, tensor: T) -> T: ...

    def adopt(self, pending: _core.Pending, like: T) -> T:
        """The result of a finished operation, with the dtype and device of `like`."""

    def int32_vector(self, values: list[int]) -> T: ...


def _resolve_op(average: bool | None, op: int | None) -> int:
    if average is None:
        return Average if op is None else op
    if not isinstance(average, bool):
        raise TypeError(f"the second argument is average, not op; write op={average!r}")
    if op is not None:
        raise ValueError("pass either op or average, not both")
    warnings.warn("average is deprecated; pass op=Average or op=Sum", DeprecationWarning, 4)
    return Average if average else Sum


def _whole_numbers(splits: Iterable[SupportsIndex] | None) -> list[int] | None:
    try:
        return None if splits is None else [operator.index(split) for split in splits]
    except TypeError:
        raise ValueError(f"splits must be a flat list of whole numbers, not {splits!r}") from None


class Collectives(Generic[T]):
    """A framework's module exports these methods as functions.

    A trailing underscore means in place. An `_async` form returns a handle for `synchronize` and
    `poll`; until then its tensors must be left alone.
    """

    def __init__(self, framework: Framework[T]) -> None:
        self._framework = framework

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        *,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return the reduction of every rank's tensor: the average, unless `op` says otherwise."""
        output = self._framework.empty_like(tensor)
        factors = prescale_factor, postscale_factor
        self._allreduce([tensor], [output], average, op, factors, name, process_set, False).wait()
        return output

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """`allreduce` in place."""
        factors = prescale_factor, postscale_factor
        self._allreduce([tensor], None, average, op, factors, name, process_set, False).wait()
        return tensor

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce` and return a handle."""
        output = self._framework.empty_like(tensor)
        factors = prescale_factor, postscale_factor
        pending = self._allreduce([tensor], [output], average, op, factors, name, process_set, True)
        return track(pending, lambda: output)

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce_` and return a handle."""
        factors = prescale_factor, postscale_factor
        pending = self._allreduce([tensor], None, average, op, factors, name, process_set, True)
        return track(pending, lambda: tensor)

    def grouped_allreduce(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        *,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`allreduce` of several tensors, of any shapes and dtypes, as one operation."""
        group = tuple(tensors)
        outputs = [self._framework.empty_like(tensor) for tensor in group]
        factors = prescale_factor, postscale_factor
        self._allreduce(group, outputs, average, op, factors, name, process_set, False).wait()
        return outputs

    def grouped_allreduce_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """`grouped_allreduce` in place."""
        group = tuple(tensors)
        factors = prescale_factor, postscale_factor
        self._allreduce(group, None, average, op, factors, name, process_set, False).wait()
        return group

    def grouped_allreduce_async(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allreduce` and return one handle."""
        group = tuple(tensors)
        outputs = tuple(self._framework.empty_like(tensor) for tensor in group)
        factors = prescale_factor, postscale_factor
        pending = self._allreduce(group, outputs, average, op, factors, name, process_set, True)
        return track(pending, lambda: outputs)

    def grouped_allreduce_async_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allreduce_` and return one handle."""
        group = tuple(tensors)
        factors = prescale_factor, postscale_factor
        pending = self._allreduce(group, None, average, op, factors, name, process_set, True)
        return track(pending, lambda: group)

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return a copy of the tensor of `root_rank`, which is a global rank."""
        output = self._framework.empty_like(tensor)
        self._broadcast(tensor, [output], root_rank, name, process_set, False).wait()
        return output

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """`broadcast` in place."""
        self._broadcast(tensor, None, root_rank, name, process_set, False).wait()
        return tensor

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `broadcast` and return a handle."""
        output = self._framework.empty_like(tensor)
        pending = self._broadcast(tensor, [output], root_rank, name, process_set, True)
        return track(pending, lambda: output)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `broadcast_` and return a handle."""
        pending = self._broadcast(tensor, None, root_rank, name, process_set, True)
        return track(pending, lambda: tensor)

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Return every rank's rows, stacked in rank order. The row counts may differ."""
        source = self._framework.readable(tensor, False)
        return self._rows(_core.allgather(source, name, id_of(process_set), True), tensor)

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `allgather` and return a handle."""
        source = self._framework.readable(tensor, True)
        pending = _core.allgather(source, name, id_of(process_set), False)
        return track(pending, lambda: self._rows(pending, tensor))

    @overload
    def alltoall(
        self, tensor: T, splits: None = None, name: str | None = ..., process_set: ProcessSet = ...
    ) -> T: ...

    @overload
    def alltoall(
        self,
        tensor: T,
        splits: Iterable[SupportsIndex],
        name: str | None = ...,
        process_set: ProcessSet = ...,
    ) -> tuple[T, T]: ...

    def alltoall(
        self,
        tensor: T,
        splits: Iterable[SupportsIndex] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | tuple[T, T]:
        """Send member i the next `splits[i]` rows, or an equal share, and return what arrives.

        With `splits`, the result is a pair: the rows, and how many came from each member.
        """
        source = self._framework.readable(tensor, False)
        pending = _core.alltoall(source, _whole_numbers(splits), name, id_of(process_set), True)
        if splits is None:
            return self._rows(pending, tensor)
        return self._rows_and_counts(pending, tensor)

    def alltoall_async(
        self,
        tensor: T,
        splits: Iterable[SupportsIndex] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `alltoall` and return a handle, whose result is always the pair."""
        source = self._framework.readable(tensor, True)
        pending = _core.alltoall(source, _whole_numbers(splits), name, id_of(process_set), False)
        return track(pending, lambda: self._rows_and_counts(pending, tensor))

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        *,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Return this rank's rows of the reduction. The first ranks get any remainder."""
        source = self._framework.readable(tensor, False)
        pending = _core.reducescatter(
            source, op, prescale_factor, postscale_factor, name, id_of(process_set), True
        )
        return self._rows(pending, tensor)

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `reducescatter` and return a handle."""
        source = self._framework.readable(tensor, True)
        pending = _core.reducescatter(
            source, op, prescale_factor, postscale_factor, name, id_of(process_set), False
        )
        return track(pending, lambda: self._rows(pending, tensor))

    def _allreduce(
        self,
        tensors: Sequence[T],
        outputs: Sequence[T] | None,
        average: bool | None,
        op: int | None,
        factors: tuple[float, float],
        name: str | None,
        process_set: ProcessSet,
        is_async: bool,
    ) -> _core.Pending:
        sources, targets = self._export(tensors, outputs, is_async)
        prescale, postscale = factors
        op = _resolve_op(average, op)
        set_id = id_of(process_set)
        return _core.allreduce(
            sources, targets, op, prescale, postscale, name, set_id, not is_async
        )

    def _broadcast(
        self,
        tensor: T,
        outputs: Sequence[T] | None,
        root_rank: int,
        name: str | None,
        process_set: ProcessSet,
        is_async: bool,
    ) -> _core.Pending:
        sources, targets = self._export([tensor], outputs, is_async)
        return _core.broadcast(sources, targets, root_rank, name, id_of(process_set), not is_async)

    def _export(
        self, tensors: Sequence[T], outputs: Sequence[T] | None, is_async: bool
    ) -> tuple[list[object], list[object] | None]:
        framework = self._framework
        if outputs is None:
            return [framework.writable(tensor, is_async) for tensor in tensors], None
        sources = [framework.readable(tensor, is_async) for tensor in tensors]
        return sources, [framework.writable(output, False) for output in outputs]

    def _rows(self, pending: _core.Pending, like: T) -> T:
        pending.wait()
        return self._framework.adopt(pending, like)

    def _rows_and_counts(self, pending: _core.Pending, like: T) -> tuple[T, T]:
        return self._rows(pending, like), self._framework.int32_vector(pending.rows_from())
