"""The collectives' public forms. Arguments are in Horovod's order, and the devices are unused."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from roundel._basics import Average
from roundel._compiled import Call, Kind
from roundel._compression import Compresses, NoneCompressor, with_compression
from roundel._naming import name_in_grouped_call
from roundel._options import resolve_op
from roundel._process_sets import ProcessSet, global_process_set
from roundel._reduction import label_of
from roundel._tensorflow.bridge import invalid, run
from roundel._tensorflow.once import note_results
from roundel._tensorflow.tensors import allreduce_slices, as_written, unwrapped


def _as_tensor(value: Any) -> Any:
    return value if isinstance(value, tf.IndexedSlices) else tf.convert_to_tensor(value)


def _named(call: Call, first: Any, ignore_name_scope: bool) -> Call:
    """Name a call in a graph, which runs in no fixed order. The default is its input's name."""
    if tf.executing_eagerly():
        return call
    # A tensor from outside the function has no name, but its constant or placeholder inside has.
    source = tf.identity(first.values if isinstance(first, tf.IndexedSlices) else first)
    name = call.name or f"{call.kind}_{source.op.inputs[0].name.replace('/', '_')}"
    return call.but(name=name, is_scoped=not ignore_name_scope)


def _run_each(tensors: list[Any], call: Call) -> list[tf.Tensor]:
    return [
        run(call.but(name=name_in_grouped_call(call.name, index, len(tensors))), [tensor])[0]
        for index, tensor in enumerate(tensors)
    ]


def _allreduce(
    values: Iterable[Any], call: Call, compression: Compresses, ignore_name_scope: bool
) -> list[Any]:
    tensors = [_as_tensor(value) for value in values]
    if not tensors:
        return []
    call = _named(call, tensors[0], ignore_name_scope)
    dense = [tensor for tensor in tensors if not isinstance(tensor, tf.IndexedSlices)]
    own = call.but(is_compressed=compression is not NoneCompressor)
    totals = iter(with_compression(compression, dense, lambda sent: run(own, sent)))
    count = len(tensors)
    results = [
        allreduce_slices(tensor, call.but(name=name_in_grouped_call(call.name, index, count)))
        if isinstance(tensor, tf.IndexedSlices)
        else next(totals)
        for index, tensor in enumerate(tensors)
    ]
    note_results(results, call.set_id)
    return results


@as_written
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Overwrite variables with the values that they have on one rank.

    Args:
        variables: TensorFlow or Keras variables. Every rank must pass a matching list.
        root_rank: The rank that sends. It is a global rank, even with a process set.
        name: Matches this call with the other ranks' calls of the same name.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        The variables that were passed in.
    """
    inputs = list(variables)
    own = [unwrapped(variable) for variable in inputs]
    for variable in own:
        if not isinstance(variable, tf.Variable):
            raise ValueError(
                f"only variables can be changed in place, not {type(variable).__name__}"
            )
    call = _broadcast_call(root_rank, name or "broadcast_variables", process_set)
    call = call.but(labels=[*map(label_of, inputs)], labels_may_differ=True, is_scoped=True)
    # value() would give a variable of mixed precision in the type of the computation.
    values = [tf.raw_ops.ReadVariableOp(resource=one.handle, dtype=one.dtype) for one in own]
    for variable, value in zip(own, run(call, values), strict=True):
        variable.assign(value)
    return inputs


@as_written
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Overwrite variables with the values of one rank, so that all ranks start out equal.

    ```python
    hvd.broadcast_variables(model.variables, root_rank=0)
    ```

    Args:
        variables: TensorFlow or Keras variables. Every rank must pass a matching list.
        root_rank: The rank that sends. It is a global rank, even with a process set.
        process_set: The ranks that take part. The default is all ranks.
        inplace: Ignored. It is accepted for compatibility with Horovod.
    """
    broadcast_(variables, root_rank, None, process_set)


def _broadcast_call(root_rank: int, name: str | None, process_set: ProcessSet) -> Call:
    Call.of("broadcast", name, process_set)  # so that only a bad root becomes TensorFlow's error
    try:
        return Call.broadcast(root_rank, name, process_set)
    except ValueError as error:
        raise invalid(f"broadcast: {error}") from None


@as_written
def alltoall(
    tensor: Any,
    splits: Sequence[int] | tf.Tensor | None = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send a different slice of a tensor's rows to each rank, and receive a slice from each.

    Args:
        tensor: The rows to send. Only the first dimension may differ between ranks.
        splits: How many consecutive rows to send to each rank, in rank order. By default all ranks
            get the same number.
        name: Matches this call with the other ranks' calls of the same name. In a graph the default
            is the name of the input tensor. Unnamed eager calls are matched in order.
        ignore_name_scope: Leaves the enclosing name scopes out of the name. Pass it with `name`
            where the ranks trace different code.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        The received rows, in the order of the ranks that sent them. If `splits` is given, the
            result is a pair of those rows and the number of rows from each rank.
    """
    own = tf.convert_to_tensor(tensor)
    call = _named(Call.of("alltoall", name, process_set), own, ignore_name_scope)
    if splits is None:
        return run(call, [own])[0]
    counts = tf.convert_to_tensor(splits)
    if not counts.dtype.is_integer or counts.shape.rank not in (1, None):
        raise invalid(f"alltoall: splits must be a flat list of whole numbers, not {splits!r}")
    rows, came = run(call, [own, tf.cast(counts, tf.int64)])
    return rows, tf.cast(came, tf.int32)


def _reducescatter(
    values: Iterable[Any], call: Call, compression: Compresses, ignore_name_scope: bool
) -> list[tf.Tensor]:
    tensors = [tf.convert_to_tensor(value) for value in values]
    if not tensors:
        return []
    call = _named(call, tensors[0], ignore_name_scope)
    call = call.but(is_compressed=compression is not NoneCompressor)
    return with_compression(compression, tensors, _run_each, call)


class Collectives:
    """The differentiable collectives, which `roundel.tensorflow` exports as functions.

    `horovod.tensorflow` exports them too, but with Horovod's conventions for their gradients.
    """

    def __init__(self, follows_horovod: bool) -> None:
        self._follows_horovod = follows_horovod

    def _call(self, kind: Kind, name: str | None, process_set: ProcessSet) -> Call:
        return Call.of(kind, name, process_set).but(follows_horovod=self._follows_horovod)

    @as_written
    def allreduce(
        self,
        tensor: Any,
        average: bool | None = None,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compresses = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        ignore_name_scope: bool = False,
    ) -> Any:
        """Combine a tensor elementwise over all ranks, and give every rank the result.

        `tf.IndexedSlices` are gathered and stay sparse. For them `op` must be `Average` or `Sum`,
        and the average of integers is in floats.

        ```python
        mean = hvd.allreduce(loss)
        total = hvd.allreduce(count, op=hvd.Sum, name="count")
        ```

        Args:
            tensor: This rank's input, with the same shape and dtype on every rank.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            device_dense: Ignored. It is accepted for compatibility with Horovod.
            device_sparse: Ignored. It is accepted for compatibility with Horovod.
            compression: Shrinks the data for the transfer, as `Compression.fp16` does.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            name: Matches this call with the other ranks' calls of the same name. In a graph the
                default is the name of the input tensor. Unnamed eager calls are matched in order.
            process_set: The ranks that take part. The default is all ranks.
            ignore_name_scope: Leaves the enclosing name scopes out of the name. Pass it with `name`
                where the ranks trace different code.

        Returns:
            A new tensor, which is identical on every rank.

        Raises:
            tf.errors.FailedPreconditionError: The ranks disagree on the shape, the dtype or the
                arguments.
            tf.errors.UnknownError: A rank has exited or is deadlocked.
        """
        call = self._call("allreduce", name, process_set)
        call = call.reducing(resolve_op(average, op), prescale_factor, postscale_factor)
        return _allreduce([tensor], call, compression, ignore_name_scope)[0]

    @as_written
    def grouped_allreduce(
        self,
        tensors: Iterable[Any],
        average: bool | None = None,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compresses = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        ignore_name_scope: bool = False,
        name: str | None = None,
    ) -> list[Any]:
        """Do an `allreduce()` of several tensors. The dense ones are sent as one operation.

        Args:
            tensors: This rank's inputs. They may differ from each other in shape and dtype, but
                every rank must pass a matching list.
            average: Deprecated. Pass `op=Average` or `op=Sum` instead.
            device_dense: Ignored. It is accepted for compatibility with Horovod.
            device_sparse: Ignored. It is accepted for compatibility with Horovod.
            compression: Shrinks the data for the transfer, as `Compression.fp16` does.
            op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
                `Product` or `Adasum`.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.
            process_set: The ranks that take part. The default is all ranks.
            ignore_name_scope: Leaves the enclosing name scopes out of the name. Pass it with `name`
                where the ranks trace different code.
            name: Matches this call with the other ranks' calls of the same name. In a graph the
                default is the name of the input tensor. Unnamed eager calls are matched in order.

        Returns:
            A new tensor for each input, in the same order.
        """
        call = self._call("allreduce", name, process_set)
        call = call.reducing(resolve_op(average, op), prescale_factor, postscale_factor)
        return _allreduce(tensors, call, compression, ignore_name_scope)

    @as_written
    def allgather(
        self,
        tensor: Any,
        name: str | None = None,
        ignore_name_scope: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> tf.Tensor:
        """Concatenate the tensors of all ranks along the first dimension, in rank order.

        Args:
            tensor: This rank's rows. Only the first dimension may differ between ranks.
            name: Matches this call with the other ranks' calls of the same name. In a graph the
                default is the name of the input tensor. Unnamed eager calls are matched in order.
            ignore_name_scope: Leaves the enclosing name scopes out of the name. Pass it with `name`
                where the ranks trace different code.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A new tensor with the rows of all ranks.
        """
        return self.grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]

    @as_written
    def grouped_allgather(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        ignore_name_scope: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> list[tf.Tensor]:
        """Do an `allgather()` of each of several tensors.

        Args:
            tensors: This rank's inputs. Only the first dimension of each may differ between ranks.
            name: Matches this call with the other ranks' calls of the same name. In a graph the
                default is the name of the input tensor. Unnamed eager calls are matched in order.
            ignore_name_scope: Leaves the enclosing name scopes out of the name. Pass it with `name`
                where the ranks trace different code.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A new tensor for each input, in the same order.
        """
        call = self._call("allgather", name, process_set)
        inputs = [*map(tf.convert_to_tensor, tensors)]
        return inputs and _run_each(inputs, _named(call, inputs[0], ignore_name_scope))

    @as_written
    def broadcast(
        self,
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        ignore_name_scope: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> tf.Tensor:
        """Send a tensor from one rank to all the others.

        Args:
            tensor: On the root, the data to send. On the other ranks, a tensor of the same shape
                and dtype.
            root_rank: The rank that sends. It is a global rank, even with a process set.
            name: Matches this call with the other ranks' calls of the same name. In a graph the
                default is the name of the input tensor. Unnamed eager calls are matched in order.
            ignore_name_scope: Leaves the enclosing name scopes out of the name. Pass it with `name`
                where the ranks trace different code.
            process_set: The ranks that take part. The default is all ranks.

        Returns:
            A new tensor with the root's values.
        """
        own = tf.convert_to_tensor(tensor)
        call = _broadcast_call(root_rank, name, process_set)
        call = call.but(follows_horovod=self._follows_horovod)
        return run(_named(call, own, ignore_name_scope), [own])[0]

    @as_written
    def reducescatter(
        self,
        tensor: Any,
        device_dense: str = "",
        compression: Compresses = NoneCompressor,
        op: int = Average,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        ignore_name_scope: bool = False,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> tf.Tensor:
        """Combine a tensor over all ranks, and give each rank its own slice of the rows.

        If the rows do not divide evenly, the first ranks get one more than the others.

        Args:
            tensor: This rank's input, with the same shape and dtype on every rank.
            device_dense: Ignored. It is accepted for compatibility with Horovod.
            compression: Shrinks the data for the transfer, as `Compression.fp16` does.
            op: How to combine the ranks' values: `Average`, `Sum`, `Min`, `Max` or `Product`.
            name: Matches this call with the other ranks' calls of the same name. In a graph the
                default is the name of the input tensor. Unnamed eager calls are matched in order.
            process_set: The ranks that take part. The default is all ranks.
            ignore_name_scope: Leaves the enclosing name scopes out of the name. Pass it with `name`
                where the ranks trace different code.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.

        Returns:
            A new tensor with this rank's rows of the result.
        """
        call = self._call("reducescatter", name, process_set)
        call = call.reducing(op, prescale_factor, postscale_factor)
        return _reducescatter([tensor], call, compression, ignore_name_scope)[0]

    @as_written
    def grouped_reducescatter(
        self,
        tensors: Iterable[Any],
        device_dense: str = "",
        compression: Compresses = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[tf.Tensor]:
        """Do a `reducescatter()` of each of several tensors.

        Args:
            tensors: This rank's inputs. They may differ from each other in shape and dtype, but
                every rank must pass a matching list.
            device_dense: Ignored. It is accepted for compatibility with Horovod.
            compression: Shrinks the data for the transfer, as `Compression.fp16` does.
            op: How to combine the ranks' values: `Average`, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part. The default is all ranks.
            prescale_factor: Multiplies each rank's input before the reduction.
            postscale_factor: Multiplies the result after the reduction.

        Returns:
            A new tensor for each input, in the same order.
        """
        call = self._call("reducescatter", None, process_set)
        return _reducescatter(
            tensors, call.reducing(op, prescale_factor, postscale_factor), compression, False
        )
