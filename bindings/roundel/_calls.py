"""Hands a framework's tensors to the runtime, and its results back."""

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from roundel import _core
from roundel._basics import Adasum
from roundel._handles import wait_for_all
from roundel._naming import member_name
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

    def adopt(self, pending: _core.Pending, like: T) -> T:
        """The result of a finished operation, with the dtype and device of `like`."""

    def int32_vector(self, values: list[int], beside: object) -> T:
        """On the device of `beside` if that is a tensor, and otherwise on the host."""


class AdasumError(_core.CollectiveError, ValueError):
    """A bad argument, to which Horovod answers with its own error."""


class NoRowsError(_core.CollectiveError, IndexError, ValueError):
    """A bad argument, to which Horovod answers with either of the first two."""


class Calls(Generic[T]):
    """A `start_` method returns at once. The others wait, and return new tensors.

    A framework that differentiates overrides those others.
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
    ) -> _core.Pending:
        sources, targets = self._export(tensors, outputs, is_async)
        op, before, after = arithmetic
        set_id = id_of(process_set)
        try:
            return _core.allreduce(
                sources, targets, op, before, after, name, set_id, not is_async, None, is_compressed
            )
        except ValueError as error:
            raise (AdasumError(*error.args) if op == Adasum else error) from None

    def allreduce(
        self, tensors: Sequence[T], arithmetic: Arithmetic, address: Address, is_compressed: bool
    ) -> list[T]:
        outputs = [self.framework.empty_like(tensor) for tensor in tensors]
        self.start_allreduce(tensors, outputs, arithmetic, *address, False, is_compressed).wait()
        return outputs

    def start_broadcast(
        self, tensor: T, output: T | None, root_rank: int, address: Address, is_async: bool
    ) -> _core.Pending:
        sources, targets = self._export([tensor], None if output is None else [output], is_async)
        name, process_set = address
        return _core.broadcast(sources, targets, root_rank, name, id_of(process_set), not is_async)

    def broadcast(self, tensor: T, root_rank: int, address: Address) -> T:
        output = self.framework.empty_like(tensor)
        self.start_broadcast(tensor, output, root_rank, address, False).wait()
        return output

    def start_allgather(
        self, tensors: Sequence[T], address: Address, is_async: bool
    ) -> list[_core.Pending]:
        members = self._members(tensors, address, is_async)
        for tensor in tensors:
            if getattr(tensor, "ndim", None) == 0:
                raise NoRowsError("allgather: the tensor is 0-d and has no rows; reshape it to 1-d")
        return [_core.allgather(source, name, id_, not is_async) for source, name, id_ in members]

    def allgather(self, tensors: Sequence[T], address: Address) -> list[T]:
        return self.results(self.start_allgather(tensors, address, False), tensors)

    def allgather_and_count(
        self, tensors: Sequence[T], address: Address
    ) -> tuple[list[T], list[list[int]]]:
        """The results, and for each the number of rows from each member."""
        pendings = self.start_allgather(tensors, address, False)
        return self.results(pendings, tensors), [pending.rows_from() for pending in pendings]

    def start_alltoall(
        self, tensor: T, splits: list[int] | None, address: Address, is_async: bool
    ) -> _core.Pending:
        source = self.framework.readable(tensor, is_async)
        name, process_set = address
        return _core.alltoall(source, splits, name, id_of(process_set), not is_async)

    def alltoall(
        self, tensor: T, splits: list[int] | None, address: Address
    ) -> tuple[T, list[int]]:
        pending = self.start_alltoall(tensor, splits, address, False)
        pending.wait()
        return self.framework.adopt(pending, tensor), pending.rows_from()

    def start_reducescatter(
        self,
        tensors: Sequence[T],
        arithmetic: Arithmetic,
        address: Address,
        is_async: bool,
        is_compressed: bool = False,
    ) -> list[_core.Pending]:
        if arithmetic[0] == Adasum:
            raise AdasumError("Adasum combines whole tensors, so it is for allreduce only")
        op, before, after = arithmetic
        return [
            _core.reducescatter(
                source, op, before, after, name, set_id, not is_async, is_compressed
            )
            for source, name, set_id in self._members(tensors, address, is_async)
        ]

    def reducescatter(
        self, tensors: Sequence[T], arithmetic: Arithmetic, address: Address, is_compressed: bool
    ) -> list[T]:
        pendings = self.start_reducescatter(tensors, arithmetic, address, False, is_compressed)
        return self.results(pendings, tensors)

    def results(self, pendings: Sequence[_core.Pending], likes: Sequence[T]) -> list[T]:
        if len(pendings) == 1:
            pendings[0].wait()
            return [self.framework.adopt(pendings[0], likes[0])]
        wait_for_all(pendings)
        return list(map(self.framework.adopt, pendings, likes))

    def _export(
        self, tensors: Sequence[T], outputs: Sequence[T] | None, is_async: bool
    ) -> tuple[list[object], list[object] | None]:
        framework = self.framework
        if outputs is None:
            return [framework.writable(tensor, is_async) for tensor in tensors], None
        sources = [framework.readable(tensor, is_async) for tensor in tensors]
        return sources, [framework.writable(output, False) for output in outputs]

    def _members(
        self, tensors: Sequence[T], address: Address, is_async: bool
    ) -> list[tuple[object, str | None, int]]:
        """A group that allocates its results is an operation for each tensor."""
        name, process_set = address
        set_id, count = id_of(process_set), len(tensors)
        if count == 1:
            return [(self.framework.readable(tensors[0], is_async), name, set_id)]
        return [
            (self.framework.readable(tensor, is_async), member_name(name, index, count), set_id)
            for index, tensor in enumerate(tensors)
        ]
