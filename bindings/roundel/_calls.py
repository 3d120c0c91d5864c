"""Passes a framework's tensors to the runtime, and turns the results into its tensors."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from roundel import _core
from roundel._basics import Adasum
from roundel._handles import wait_for_all
from roundel._naming import name_in_grouped_call
from roundel._process_sets import ProcessSet, id_of

T = TypeVar("T")

Arithmetic = tuple[int, float, float]  # the op, and the factors before and after it
Address = tuple[str | None, ProcessSet]  # what an operation is matched by


class Framework(Protocol[T]):
    """What the collectives need to know of a tensor type."""

    def readable(self, tensor: T, outlives_call: bool) -> object:
        """The tensor's values, in a form that `_core` imports."""

    def writable(self, tensor: T, outlives_call: bool) -> object:
        """The tensor's own memory, in a form that `_core` imports."""

    def empty_like(self, tensor: T) -> T: ...

    def empty_share(self, tensor: T, process_set: ProcessSet) -> T | None:
        """Return an output for this rank's rows of a reducescatter, if the tensor is on a GPU.

        On the host the runtime's own memory is better: it needs no copy either, and its pages are
        mapped already.
        """

    def adopt(self, work: _core.Work, like: T) -> T:
        """Return a finished operation's result as a tensor with the dtype and device of `like`."""

    def int32_vector(self, values: list[int], beside: object) -> T:
        """Return a tensor on the device of `beside` if that is a tensor, or else on the host."""


class AdasumError(_core.CollectiveError, ValueError):
    """Adasum was misused. It is a CollectiveError too, since that is what Horovod raises."""


class NoRowsError(_core.CollectiveError, IndexError, ValueError):
    """allgather was given a 0-d tensor. Horovod raises a CollectiveError or an IndexError."""


class Calls(Generic[T]):
    """The collectives on one framework's tensors, below their public signatures.

    A `start_` method returns at once. The others wait and return new tensors, and a framework with
    autograd overrides them to record gradients. `outputs=None` means in place, which such a
    framework hears of through the `note_` methods.
    """

    def __init__(self, framework: Framework[T]) -> None:
        self.framework = framework

    def start_allreduce(
        self,
        tensors: Sequence[T],
        outputs: Sequence[T] | None,
        arithmetic: Arithmetic,
        name: str | None,
        process_set: ProcessSet,
        is_async: bool,
        is_compressed: bool = False,
    ) -> _core.Work:
        sources, targets = self._export(tensors, outputs, is_async)
        op, before, after = arithmetic
        set_id = id_of(process_set)
        try:
            work = _core.allreduce(
                sources,
                op,
                name,
                set_id,
                prescale=before,
                postscale=after,
                outputs=targets,
                wait_follows=not is_async,
                is_compressed=is_compressed,
            )
        except ValueError as error:
            raise (AdasumError(*error.args) if op == Adasum else error) from None
        if outputs is None:
            self.note_allreduce_in_place(tensors, arithmetic, process_set)
        return work

    def note_allreduce_in_place(
        self, tensors: Sequence[T], arithmetic: Arithmetic, process_set: ProcessSet
    ) -> None:
        """Called once an allreduce that overwrites the tensors has started."""

    def allreduce(
        self, tensors: Sequence[T], arithmetic: Arithmetic, address: Address, is_compressed: bool
    ) -> list[T]:
        outputs = [self.framework.empty_like(tensor) for tensor in tensors]
        self.start_allreduce(tensors, outputs, arithmetic, *address, False, is_compressed).wait()
        return outputs

    def start_broadcast(
        self, tensor: T, output: T | None, root_rank: int, address: Address, is_async: bool
    ) -> _core.Work:
        sources, targets = self._export([tensor], None if output is None else [output], is_async)
        name, process_set = address
        work = _core.broadcast(sources, root_rank, name, id_of(process_set), targets, not is_async)
        if output is None:
            self.note_broadcast_in_place(tensor, root_rank, process_set)
        return work

    def note_broadcast_in_place(self, tensor: T, root_rank: int, process_set: ProcessSet) -> None:
        """Called once a broadcast that overwrites the tensor has started, on the root too."""

    def broadcast(self, tensor: T, root_rank: int, address: Address) -> T:
        output = self.framework.empty_like(tensor)
        self.start_broadcast(tensor, output, root_rank, address, False).wait()
        return output

    def start_allgather(
        self, tensors: Sequence[T], address: Address, is_async: bool
    ) -> list[_core.Work]:
        operations = self._per_tensor(tensors, address, is_async)
        for tensor in tensors:
            if getattr(tensor, "ndim", None) == 0:
                raise NoRowsError("allgather: the tensor is 0-d and has no rows; reshape it to 1-d")
        return [_core.allgather(*operation, not is_async) for operation in operations]

    def allgather(self, tensors: Sequence[T], address: Address) -> list[T]:
        return self.results(self.start_allgather(tensors, address, False), tensors)

    def allgather_and_count(
        self, tensors: Sequence[T], address: Address
    ) -> tuple[list[T], list[list[int]]]:
        """Return the results, and for each the number of rows from each rank."""
        works = self.start_allgather(tensors, address, False)
        return self.results(works, tensors), [work.rows_from() for work in works]

    def start_alltoall(
        self, tensor: T, splits: list[int] | None, address: Address, is_async: bool
    ) -> _core.Work:
        source = self.framework.readable(tensor, is_async)
        name, process_set = address
        return _core.alltoall(source, splits, name, id_of(process_set), not is_async)

    def alltoall(
        self, tensor: T, splits: list[int] | None, address: Address
    ) -> tuple[T, list[int]]:
        work = self.start_alltoall(tensor, splits, address, False)
        work.wait()
        return self.framework.adopt(work, tensor), work.rows_from()

    def start_reducescatter(
        self,
        tensors: Sequence[T],
        arithmetic: Arithmetic,
        address: Address,
        is_async: bool,
        is_compressed: bool = False,
    ) -> tuple[list[_core.Work], Callable[[], list[T]]]:
        """Return the operations, and a function that gives the results once they have ended."""
        op, before, after = arithmetic
        if op == Adasum:
            raise AdasumError("Adasum combines whole tensors, so it is for allreduce only")
        framework, operations = self.framework, self._per_tensor(tensors, address, is_async)
        works, outputs = [], []
        for tensor, (source, name, set_id) in zip(tensors, operations, strict=True):
            how = op, name, set_id, before, after, not is_async, is_compressed
            output = framework.empty_share(tensor, address[1])
            if output is None:
                works.append(_core.reducescatter(source, *how))
            else:
                target = framework.writable(output, False)
                works.append(_core.reducescatter_into([source], [target], None, *how))
            outputs.append(output)
        return works, lambda: [
            framework.adopt(work, tensor) if output is None else output
            for work, tensor, output in zip(works, tensors, outputs, strict=True)
        ]

    def reducescatter(
        self, tensors: Sequence[T], arithmetic: Arithmetic, address: Address, is_compressed: bool
    ) -> list[T]:
        works, shares = self.start_reducescatter(tensors, arithmetic, address, False, is_compressed)
        wait_for_all(works)
        return shares()

    def results(self, works: Sequence[_core.Work], likes: Sequence[T]) -> list[T]:
        if len(works) == 1:
            works[0].wait()
            return [self.framework.adopt(works[0], likes[0])]
        wait_for_all(works)
        return list(map(self.framework.adopt, works, likes))

    def _export(
        self, tensors: Sequence[T], outputs: Sequence[T] | None, is_async: bool
    ) -> tuple[list[object], list[object] | None]:
        framework = self.framework
        if outputs is None:
            return [framework.writable(tensor, is_async) for tensor in tensors], None
        sources = [framework.readable(tensor, is_async) for tensor in tensors]
        return sources, [framework.writable(output, False) for output in outputs]

    def _per_tensor(
        self, tensors: Sequence[T], address: Address, is_async: bool
    ) -> list[tuple[object, str | None, int]]:
        """Return the source, name and set id of each tensor's own operation."""
        name, process_set = address
        set_id, count = id_of(process_set), len(tensors)
        if count == 1:
            return [(self.framework.readable(tensors[0], is_async), name, set_id)]
        return [
            (
                self.framework.readable(tensor, is_async),
                name_in_grouped_call(name, index, count),
                set_id,
            )
            for index, tensor in enumerate(tensors)
        ]
