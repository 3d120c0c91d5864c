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
    """The collectives, which `roundel.torch` and `roundel.numpy` export as functions.

    Every rank of the process set must make the same call. A name that ends in `_` works in place.
    An `_async` form returns a handle at once; do not read or change its tensors until you have
    passed that handle to `synchronize()`.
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
        """Combine a tensor elementwise over all ranks, and give every rank the result.

        ```python
        mean = hvd.allreduce(loss)
        total = hvd.allreduce(count, op=hvd.Sum, name="count")
        ```

        Args:
            tensor: This rank's input, with the same shape and dtype on every rank.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            compression: Shrinks the data for the transfer, as `Compression.fp16` does.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A new tensor, which is identical on every rank. The input is unchanged.

        Raises:
            CollectiveError: The ranks disagree on the shape, the dtype or the arguments, or a rank
                has exited or is deadlocked.
        """
        arithmetic = resolve_op(average, op), prescale_factor, postscale_factor
        reduce, address = self._calls.allreduce, (name, process_set)
        return _with_compression(reduce, compression, [tensor], arithmetic, address)[0]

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
        """Do an `allreduce()` in place.

        Args:
            tensor: This rank's input, which is overwritten with the result.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            The tensor that was passed in.
        """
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
        """Start `allreduce()`, and return without waiting for it.

        Args:
            tensor: This rank's input, with the same shape and dtype on every rank.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is a new tensor.
        """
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
        """Start `allreduce_()`, and return without waiting for it.

        Args:
            tensor: This rank's input, which is overwritten with the result.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is the tensor that was passed in.
        """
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
        """Do an `allreduce()` of several tensors as one operation.

        Args:
            tensors: This rank's inputs. They may differ from each other in shape and dtype, but
                every rank must pass a matching list.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            compression: Shrinks the data for the transfer, as `Compression.fp16` does.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A new tensor for each input, in the same order.
        """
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
        """Do a `grouped_allreduce()` in place.

        Args:
            tensors: This rank's inputs, which are overwritten with the results.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            The tensors that were passed in.
        """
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
        """Start `grouped_allreduce()`, and return without waiting for it.

        Args:
            tensors: This rank's inputs. They may differ from each other in shape and dtype, but
                every rank must pass a matching list.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is a tuple of new tensors.
        """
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
        """Start `grouped_allreduce_()`, and return without waiting for it.

        Args:
            tensors: This rank's inputs, which are overwritten with the results.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is a tuple of the tensors that
                were passed in.
        """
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
        """Send a tensor from one rank to all the others.

        ```python
        weights = hvd.broadcast(weights, root_rank=0)
        ```

        Args:
            tensor: On the root, the data to send. On the other ranks, a tensor of the same shape
                and dtype.
            root_rank: The rank that sends. It is a global rank, even with a process set.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A new tensor with the root's values.

        Raises:
            CollectiveError: The ranks disagree on the shape, the dtype or the arguments, or a rank
                has exited or is deadlocked.
        """
        return self._calls.broadcast(tensor, root_rank, (name, process_set))

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Do a `broadcast()` in place.

        Args:
            tensor: On the root, the data to send. On the other ranks, a tensor of the same shape
                and dtype, which is overwritten.
            root_rank: The rank that sends. It is a global rank, even with a process set.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            The tensor that was passed in.
        """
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
        """Start `broadcast()`, and return without waiting for it.

        Args:
            tensor: On the root, the data to send. On the other ranks, a tensor of the same shape
                and dtype.
            root_rank: The rank that sends. It is a global rank, even with a process set.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is a new tensor.
        """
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
        """Start `broadcast_()`, and return without waiting for it.

        Args:
            tensor: On the root, the data to send. On the other ranks, a tensor of the same shape
                and dtype, which is overwritten.
            root_rank: The rank that sends. It is a global rank, even with a process set.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is the tensor that was passed in.
        """
        work = self._calls.start_broadcast(tensor, None, root_rank, (name, process_set), True)
        return track(work, tensor)

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Concatenate the tensors of all ranks along the first dimension, in rank order.

        ```python
        all_predictions = hvd.allgather(predictions)
        ```

        Args:
            tensor: This rank's rows. Only the first dimension may differ between ranks.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A new tensor with the rows of all ranks.

        Raises:
            CollectiveError: The ranks disagree on the shape, the dtype or the arguments, or a rank
                has exited or is deadlocked.
        """
        return self._calls.allgather([tensor], (name, process_set))[0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `allgather()`, and return without waiting for it.

        Args:
            tensor: This rank's rows. Only the first dimension may differ between ranks.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is a new tensor.
        """
        works = self._calls.start_allgather([tensor], (name, process_set), True)
        return track_all(works, lambda: self._calls.results(works, [tensor])[0])

    def grouped_allgather(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """Do an `allgather()` of each of several tensors.

        Args:
            tensors: This rank's inputs. Only the first dimension of each may differ between ranks.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A new tensor for each input, in the same order.
        """
        return tuple(self._calls.allgather([*tensors], (name, process_set)))

    def grouped_allgather_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allgather()`, and return without waiting for it.

        Args:
            tensors: This rank's inputs. Only the first dimension of each may differ between ranks.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is a tuple of new tensors.
        """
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
        """Send a different slice of a tensor's rows to each rank, and receive a slice from each.

        ```python
        # On two ranks: send one row to rank 0, and the next three to rank 1.
        rows, counts = hvd.alltoall(tensor, splits=[1, 3])
        ```

        Args:
            tensor: The rows to send. Only the first dimension may differ between ranks.
            splits: How many consecutive rows to send to each rank, in rank order. By default all
                ranks get the same number.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            The received rows, in the order of the ranks that sent them. If `splits` is given, the
                result is a pair of those rows and the number of rows from each rank.

        Raises:
            CollectiveError: The ranks disagree on the shape, the dtype or the arguments, or a rank
                has exited or is deadlocked.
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
        """Start `alltoall()`, and return without waiting for it.

        Args:
            tensor: The rows to send. Only the first dimension may differ between ranks.
            splits: How many consecutive rows to send to each rank, in rank order. By default all
                ranks get the same number.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is a pair of the received rows and
                the number of rows from each rank, even without `splits`.
        """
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
        """Combine a tensor over all ranks, and give each rank its own slice of the rows.

        If the rows do not divide evenly, the first ranks get one more than the others.

        ```python
        own_rows = hvd.reducescatter(gradient, op=hvd.Sum)
        ```

        Args:
            tensor: This rank's input, with the same shape and dtype on every rank.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            compression: Shrinks the data for the transfer, as `Compression.fp16` does.
            op: How to combine the ranks' values: `Average`, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part. The default is all ranks.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.

        Returns:
            A new tensor with this rank's rows of the result.

        Raises:
            CollectiveError: The ranks disagree on the shape, the dtype or the arguments, or a rank
                has exited or is deadlocked.
        """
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
        """Start `reducescatter()`, and return without waiting for it.

        Args:
            tensor: This rank's input, with the same shape and dtype on every rank.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            op: How to combine the ranks' values: `Average`, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part. The default is all ranks.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is a new tensor.
        """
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
        """Do a `reducescatter()` of each of several tensors.

        Args:
            tensors: This rank's inputs. They may differ from each other in shape and dtype, but
                every rank must pass a matching list.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            compression: Shrinks the data for the transfer, as `Compression.fp16` does.
            op: How to combine the ranks' values: `Average`, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part. The default is all ranks.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.

        Returns:
            A new tensor for each input, in the same order.
        """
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
        """Start `grouped_reducescatter()`, and return without waiting for it.

        Args:
            tensors: This rank's inputs. They may differ from each other in shape and dtype, but
                every rank must pass a matching list.
            name: Matches this call with the other ranks' calls of the same name, in any order.
                Unnamed calls are matched in the order in which they are made.
            op: How to combine the ranks' values: `Average`, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part. The default is all ranks.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is a tuple of new tensors.
        """
        arithmetic, address = (op, prescale_factor, postscale_factor), (name, process_set)
        works, shares = self._calls.start_reducescatter([*tensors], arithmetic, address, True)
        return track_all(works, lambda: tuple(shares()))
