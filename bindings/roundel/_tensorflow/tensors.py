"""TensorFlow's gradients as a Reduction sees them."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import tensorflow as tf

from roundel import _core
from roundel._basics import Average, Sum
from roundel._compiled import Call
from roundel._options import Groups, indices_in_groups
from roundel._reduction import Tensors
from roundel._tensorflow import bridge

F = TypeVar("F", bound=Callable[..., Any])

# The variables that a tape has kept local, by key. An entry lasts as long as its variable does.
local_sources: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def as_written(function: F) -> F:
    """Keep AutoGraph from rewriting the function, and all that it calls."""
    return tf.autograph.experimental.do_not_convert(function)  # type: ignore[no-any-return]


def unwrapped(variable: Any) -> Any:
    """The tf.Variable inside a variable of Keras."""
    return variable.value if hasattr(variable, "path") else variable


def allreduce_slices(slices: tf.IndexedSlices, call: Call) -> tf.IndexedSlices:
    if call.op not in (Average, Sum) or call.prescale * call.postscale != 1:
        raise NotImplementedError(
            "IndexedSlices can be reduced only by Average or Sum, and with no scale factors. "
            "Make them dense with tf.convert_to_tensor(), or pass sparse_as_dense=True"
        )
    gather = call.but(kind="allgather")
    values, _ = bridge.run(gather, [slices.values])
    # Their dtype follows the batch's, and so could differ between ranks.
    own_indices = tf.cast(slices.indices, tf.int64)
    indices, _ = bridge.run(gather.but(name=call.name and f"{call.name}.indices"), [own_indices])
    if call.op == Average:
        # Each term is divided before the rows are added, so integers become floats, as with `/`.
        if values.dtype.is_integer:
            values = tf.cast(values, tf.float32 if values.dtype.size <= 2 else tf.float64)
        values /= call.group_size
    return tf.IndexedSlices(values, tf.cast(indices, slices.indices.dtype), slices.dense_shape)


def _bytes_of(source: Any) -> int:
    # A tensor's shape may be known on some ranks only.
    is_variable = isinstance(source, tf.Variable)
    return int((source.shape.num_elements() or 0) * source.dtype.size) if is_variable else 0


class _TensorFlow(Tensors):
    """The Tensors of TensorFlow, eager or in a graph."""

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def buckets(self, variables: list[Any], groups: Groups) -> list[list[int]]:
        if not self.is_tracing():
            return super().buckets(variables, groups)
        sizes = [_bytes_of(unwrapped(variable)) for variable in variables]
        indices = indices_in_groups(groups, variables, self.key)
        return _core.cut_into_buckets(sizes, _core.bucket_size(), indices)

    def key(self, variable: Any) -> Hashable:
        return id(unwrapped(variable))

    def kept_by_tapes(self) -> set[Hashable]:
        return set(local_sources)

    def zeros(self, variable: Any, is_sparse: bool) -> Any:
        own = unwrapped(variable)
        if not is_sparse:
            return tf.zeros_like(own)
        rows = tf.zeros([0, *own.shape[1:]], own.dtype)
        return tf.IndexedSlices(rows, tf.zeros([0], tf.int64), tf.shape(own))

    def placeholder(self) -> Any:
        return tf.zeros([0])

    def mismatch(self, message: str) -> Exception:
        return tf.errors.FailedPreconditionError(None, None, message)  # type: ignore[no-any-return]

    def wait(self, work: _core.Work) -> None:
        bridge.wait(work)

    def scale(self, gradient: Any, factor: float) -> Any:
        return tf.math.scalar_mul(factor, gradient)

    def is_sparse(self, gradient: Any) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def densify(self, gradient: Any) -> Any:
        return tf.convert_to_tensor(gradient)

    def allreduce(self, tensors: list[Any], call: Call) -> list[Any]:
        # Keras numbers its scopes by what this rank has built before.
        with tf.name_scope(""):
            return bridge.run(call, tensors, are_gradients=True)

    def sparse_allreduce(self, gradient: Any, call: Call) -> Any:
        with tf.name_scope(""):
            return allreduce_slices(gradient, call.but(prescale=1.0, postscale=1.0))


TENSORS = _TensorFlow()
