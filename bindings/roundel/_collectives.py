"""The public collectives that PyTorch and NumPy share. Arguments are in Horovod's order."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, SupportsIndex, TypeVar, overload

from roundel import _core
from roundel._basics import Adasum, Average
from roundel._calls import Address, Arithmetic, Calls
from roundel._compression import Compresses, NoneCompressor, with_compression
from roundel._handles import track, track_all
from roundel._options import resolve_op
from roundel._process_sets import ProcessSet, global_process_set, id_of

T = TypeVar("T")


def _whole_numbers(splits: Iterable[SupportsIndex] | None) -> list[int] | None:
    try:
        return None if splits is None else [operator.index(split) for split in splits]
    except TypeError:
        raise ValueError(f"splits must be a flat list of whole numbers, not {splits!r}") from None


def _with_compression(
    reduce: Callable[[Sequence[T], Arithmetic, Address, bool], list[T]],
    compression: Compresses,
    tensors: list[T],
    arithmetic: Arithmetic,
    address: Address,
) -> list[T]:
    if compression is NoneCompressor:
        return reduce(tensors, arithmetic, address, False)
    return with_compression(compression, tensors, reduce, arithmetic, address, True)


class Collectives(Generic[T]):
    """The public collectives, which a framework's module exports as functions.

    A trailing underscore means in place. An `_async` form returns a handle for `synchronize` and
    `poll`; until then its tensors must be left alone.
    """

    def __init__(self, calls: Calls[T]) -> None:
        self._calls = calls
        self._framework = calls.framework

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: Compresses = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return the reduction of every rank's tensor: the average, unless `op` says otherwise."""
        arithmetic = resolve_op(average, op), prescale_factor, postscale_factor
        address = name, process_set
        return _with_compression(self._calls.allreduce, compression, [tensor], arithmetic, address)[
            0
        ]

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
        if average is not None or op is None:
            op = resolve_op(average, op)
        arithmetic = op, prescale_factor, postscale_factor
        if op == Adasum:
            self._calls.start_allreduce([tensor], None, arithmetic, name, process_set, False).wait()
            return tensor
        # Straight to the runtime: each Python call on the way adds 10% to a small allreduce. The
        # factors are positional, since as keywords they would add 1%.
        tensors, set_id = [self._framework.writable(tensor, False)], id_of(process_set)
        work = _core.allreduce(tensors, op, name, set_id, prescale_factor, postscale_factor)
        self._calls.note_allreduce_in_place((tensor,), arithmetic, process_set)
        work.wait()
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
        arithmetic = resolve_op(average, op), prescale_factor, postscale_factor
        work = self._calls.start_allreduce([tensor], [output], arithmetic, name, process_set, True)
        return track(work, output)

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
        arithmetic = resolve_op(average, op), prescale_factor, postscale_factor
        work = self._calls.start_allreduce([tensor], None, arithmetic, name, process_set, True)
        return track(work, tensor)

    def grouped_allreduce(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        compression: Compresses = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`allreduce` of several tensors, of any shapes and dtypes, as one operation."""
        arithmetic = resolve_op(average, op), prescale_factor, postscale_factor
        address = name, process_set
        return _with_compression(
            self._calls.allreduce, compression, [*tensors], arithmetic, address
        )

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
        inputs = tuple(tensors)
        arithmetic = resolve_op(average, op), prescale_factor, postscale_factor
        self._calls.start_allreduce(inputs, None, arithmetic, name, process_set, False).wait()
        return inputs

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
        inputs = tuple(tensors)
        outputs = tuple(self._framework.empty_like(tensor) for tensor in inputs)
        arithmetic = resolve_op(average, op), prescale_factor, postscale_factor
        work = self._calls.start_allreduce(inputs, outputs, arithmetic, name, process_set, True)
        return track(work, outputs)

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
        inputs = tuple(tensors)
        arithmetic = resolve_op(average, op), prescale_factor, postscale_factor
        work = self._calls.start_allreduce(inputs, None, arithmetic, name, process_set, True)
        return track(work, inputs)

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return a copy of the tensor of `root_rank`, which is a global rank."""
        return self._calls.broadcast(tensor, root_rank, (name, process_set))

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """`broadcast` in place."""
        # Straight to the runtime, as in allreduce_().
        tensors = [self._framework.writable(tensor, False)]
        work = _core.broadcast(tensors, root_rank, name, id_of(process_set))
        self._calls.note_broadcast_in_place(tensor, root_rank, process_set)
        work.wait()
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
        work = self._calls.start_broadcast(tensor, output, root_rank, (name, process_set), True)
        return track(work, output)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `broadcast_` and return a handle."""
        work = self._calls.start_broadcast(tensor, None, root_rank, (name, process_set), True)
        return track(work, tensor)

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Return every rank's rows, stacked in rank order. The row counts may differ."""
        return self._calls.allgather([tensor], (name, process_set))[0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `allgather` and return a handle."""
        works = self._calls.start_allgather([tensor], (name, process_set), True)
        return track_all(works, lambda: self._calls.results(works, [tensor])[0])

    def grouped_allgather(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """`allgather` of several tensors, of any shapes and dtypes."""
        return tuple(self._calls.allgather([*tensors], (name, process_set)))

    def grouped_allgather_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allgather` and return one handle."""
        inputs = [*tensors]
        works = self._calls.start_allgather(inputs, (name, process_set), True)
        return track_all(works, lambda: tuple(self._calls.results(works, inputs)))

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
        """Send group rank i the next `splits[i]` rows, or an equal share, and return what arrives.

        With `splits`, the result is a pair: the rows, and how many came from each rank.
        """
        address = name, process_set
        rows, counts = self._calls.alltoall(tensor, _whole_numbers(splits), address)
        return rows if splits is None else (rows, self._framework.int32_vector(counts, splits))

    def alltoall_async(
        self,
        tensor: T,
        splits: Iterable[SupportsIndex] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `alltoall` and return a handle, whose result is always the pair."""
        address = name, process_set
        work = self._calls.start_alltoall(tensor, _whole_numbers(splits), address, True)

        def result() -> tuple[T, T]:
            counts = self._framework.int32_vector(work.rows_from(), splits)
            return self._framework.adopt(work, tensor), counts

        return track_all([work], result)

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Compresses = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Return this rank's rows of the reduction. The first ranks get any remainder."""
        arithmetic, address = (op, prescale_factor, postscale_factor), (name, process_set)
        reduce = self._calls.reducescatter
        return _with_compression(reduce, compression, [tensor], arithmetic, address)[0]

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
        arithmetic, address = (op, prescale_factor, postscale_factor), (name, process_set)
        works, shares = self._calls.start_reducescatter([tensor], arithmetic, address, True)
        return track_all(works, lambda: shares()[0])

    def grouped_reducescatter(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        compression: Compresses = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        """`reducescatter` of several tensors, of any shapes and dtypes."""
        arithmetic, address = (op, prescale_factor, postscale_factor), (name, process_set)
        reduce = self._calls.reducescatter
        return _with_compression(reduce, compression, [*tensors], arithmetic, address)

    def grouped_reducescatter_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `grouped_reducescatter` and return one handle."""
        arithmetic, address = (op, prescale_factor, postscale_factor), (name, process_set)
        works, shares = self._calls.start_reducescatter([*tensors], arithmetic, address, True)
        return track_all(works, lambda: tuple(shares()))
