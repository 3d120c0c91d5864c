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
    """Give the variables the values that they have on `root_rank`, and return them."""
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
    """Give the variables the values that they have on `root_rank`. `inplace` has no effect."""
    broadcast_(variables, root_rank, None, process_set)


def _broadcast_call(root_rank: int, name: str | None, process_set: ProcessSet) -> Call:
    Call.of("broadcast", name, process_set)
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
    """Send group rank i the next `splits[i]` rows, or an equal share, and return what arrives.

    With `splits`, the result is a pair: the rows, and how many came from each rank.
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
    """The collectives whose gradients differ between roundel.tensorflow and horovod.tensorflow."""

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
        """Return the reduction of every rank's tensor: the average, unless `op` says otherwise.

        `IndexedSlices` are gathered, and stay sparse. The average of integer ones is in floats.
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
        """`allreduce` of tensors of any shapes and dtypes. The dense ones are one operation."""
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
        """Return every rank's rows, stacked in rank order. The row counts may differ."""
        return self.grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]

    @as_written
    def grouped_allgather(
        self,
        tensors: Iterable[Any],
        name: str | None = None,
        ignore_name_scope: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> list[tf.Tensor]:
        """`allgather` of several tensors, of any shapes and dtypes."""
        call, inputs = (
            self._call("allgather", name, process_set),
            [*map(tf.convert_to_tensor, tensors)],
        )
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
        """Return a copy of the tensor of `root_rank`, which is a global rank."""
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
        """Return this rank's rows of the reduction. The first ranks get any remainder."""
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
        """`reducescatter` of several tensors, of any shapes and dtypes."""
        call = self._call("reducescatter", None, process_set)
        return _reducescatter(
            tensors, call.reducing(op, prescale_factor, postscale_factor), compression, False
        )
