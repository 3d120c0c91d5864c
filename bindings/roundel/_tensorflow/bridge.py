"""Runs a call on TensorFlow's tensors: at once when eager, and otherwise as a node of the graph."""

import contextlib
import math
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from roundel import _core
from roundel._compat.tensorflow import is_under_xla, record_gradient, run_independently
from roundel._compiled import DTYPES, Call
from roundel._extras import release_in
from roundel._tensorflow import gpu
from roundel.numpy._framework import FRAMEWORK as NUMPY

OP_TYPE = "RoundelCollective"
_ALIGNMENT = 64  # in bytes; TensorFlow copies an array that is less aligned

# The name of each graph's last join node. It lasts as long as the graph, across shutdown() too.
last_join: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()

_core.register_with_tensorflow(lends_callbacks=release_in(tf.__version__) < (2, 22))
_core.register_gpu_kernel("GPU")


def run(call: Call, inputs: Sequence[Any], are_gradients: bool = False) -> list[tf.Tensor]:
    """Run a collective, and return its outputs.

    Allreduce and broadcast return a tensor for each input. The others return the rows, and the
    number of rows from each rank. An alltoall's second input, if any, is its splits. Only the
    gradients in a graph (`are_gradients`) may stay on a GPU.
    """
    tensors = [tf.convert_to_tensor(one) for one in inputs]
    for tensor in tensors:
        if tensor.dtype.name not in DTYPES:
            raise invalid(
                f"{call.kind}: Roundel does not support a tensor of dtype {tensor.dtype.name}"
            )
    if not tensors:
        return []
    if tf.executing_eagerly():
        outputs = _run_now(call, tensors)
        call = call.but(name="")  # a backward pass is in the same order everywhere
    else:
        device = gpu.device_for_gradients(tensors) if are_gradients else gpu.CPU
        call, node = _add_node(call, tensors, device)
        tensors, outputs = list(node.inputs), list(node.outputs)
    record_gradient(OP_TYPE, tensors, ("call", call.text()), outputs)
    return outputs


def invalid(message: str) -> Exception:
    return tf.errors.InvalidArgumentError(None, None, message)  # type: ignore[no-any-return]


def wait(work: _core.Work) -> None:
    try:
        work.wait()
    except _core.CollectiveError as error:
        kind = tf.errors.FailedPreconditionError if work.is_refused() else tf.errors.UnknownError
        raise kind(None, None, str(error)) from None


def check_graph_is_supported(what: str) -> None:
    """Raise if the graph that is being traced cannot run a collective: under XLA, or in TF1."""
    if is_under_xla():
        raise ValueError(
            f"{what} cannot run inside a function that TensorFlow compiles with XLA. Pass "
            "jit_compile=False to model.compile() or tf.function(). The forward pass can stay "
            "compiled, in a tf.function(jit_compile=True) of its own"
        )
    if not tf.compat.v1.executing_eagerly_outside_functions() or not tf.inside_function():
        raise NotImplementedError(
            f"{what}: Roundel does not run in TF1 graphs and sessions; use tf.function, and do not "
            "call disable_eager_execution()"
        )


@contextlib.contextmanager
def _errors_of_tensorflow() -> Iterator[None]:
    try:
        yield
    except _core.CollectiveError as error:
        raise tf.errors.UnknownError(None, None, str(error)) from None
    except ValueError as error:
        raise invalid(str(error)) from None


def _run_now(call: Call, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    arrays = [np.asarray(tensor) for tensor in tensors]
    splits = arrays.pop().tolist() if call.kind == "alltoall" and len(arrays) > 1 else None
    results = [_aligned_like(array) for array in arrays] if call.is_elementwise else []
    sources = [NUMPY.readable(array, False) for array in arrays]
    targets = [NUMPY.writable(result, False) for result in results]
    with _errors_of_tensorflow():
        work = _core.start_call(call.text(), sources, outputs=targets, splits=splits)
    wait(work)
    if not call.is_elementwise:
        results = [NUMPY.adopt(work, arrays[0]), np.array(work.rows_from(), np.int64)]
    return [tf.constant(result) for result in results]


def _aligned_like(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    offset = -room.ctypes.data % _ALIGNMENT
    return np.ndarray(array.shape, array.dtype, room, offset)


def _add_node(call: Call, tensors: list[tf.Tensor], device: str) -> tuple[Call, tf.Operation]:
    check_graph_is_supported(f"{call.kind} '{call.name}'")
    graph = tf.compat.v1.get_default_graph()
    # A node's name allows few characters, and the graph numbers names that repeat.
    name = graph.unique_name(re.sub(r"^[^A-Za-z0-9.]|[^\w./-]|/$", "_", call.name, flags=re.ASCII))
    call = call.but(name=name if call.is_scoped else name.rsplit("/", 1)[-1])
    shapes = _shapes_of_outputs(call, tensors)
    dtypes = [one.dtype for one in tensors] if call.is_elementwise else [tensors[0].dtype, tf.int64]
    attributes = {
        "call": tf.compat.v1.AttrValue(s=call.text().encode()),
        "Tin": _type_list([tensor.dtype for tensor in tensors]),
        "Tout": _type_list(dtypes),
    }
    joins = [graph.get_operation_by_name(last_join[graph])] if graph in last_join else []
    with tf.device(device), tf.control_dependencies(joins):
        node = graph.create_op(OP_TYPE, tensors, dtypes, name=f"{name}/", attrs=attributes)
    for output, shape in zip(node.outputs, shapes, strict=True):
        output.set_shape(shape)
    # tf.function would otherwise chain stateful nodes in the order in which this rank traced them.
    run_independently(node)
    return call, node


def _type_list(dtypes: list[tf.DType]) -> Any:
    value = tf.compat.v1.AttrValue()
    value.list.type.extend(dtype.as_datatype_enum for dtype in dtypes)
    return value


def _shapes_of_outputs(call: Call, tensors: list[tf.Tensor]) -> list[Any]:
    if call.is_elementwise:
        return [tensor.shape for tensor in tensors]
    shape = tensors[0].shape
    rows = None
    if call.kind == "reducescatter" and shape.rank and shape[0] is not None:
        rows = math.ceil((shape[0] - call.group_rank) / call.group_size)
    counts = 0 if call.kind == "reducescatter" else call.group_size
    return [tf.TensorShape([rows]).concatenate(shape[1:]) if shape.rank else None, [counts]]
