"""The collectives' gradients: the derivatives of the sum of the ranks' losses."""

from typing import Any

import tensorflow as tf

from roundel import _core
from roundel._compiled import Call
from roundel._derivatives import check_differentiable, op_for_copies, reducescatter_factor
from roundel._tensorflow.bridge import OP_TYPE, run

_REMEDY = "put tf.stop_gradient() around it"


@tf.RegisterGradient(OP_TYPE)  # type: ignore[untyped-decorator]
def _gradient(node: Any, *gradients: Any) -> list[tf.Tensor | None]:
    call = Call.parse(node.get_attr("call"))
    inputs = list(node.inputs)
    # Choose by dtype, on which ranks agree, and not by whether this rank has a gradient.
    indices = [
        index
        for index, tensor in enumerate(inputs)
        if tensor.dtype.is_floating or tensor.dtype.is_complex
    ]
    incoming = [
        tf.zeros_like(node.outputs[index]) if gradients[index] is None else gradients[index]
        for index in indices
    ]
    with tf.name_scope(""):
        results = _RULES[call.kind](call, node, incoming) if indices else []
    by_index = dict(zip(indices, results, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]


def _allreduce(call: Call, node: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    if not call.follows_horovod:
        check_differentiable("allreduce", call.op, _REMEDY)
    back = call.backward("allreduce").reducing(call.op, call.prescale, call.postscale)
    return run(back.but(is_compressed=call.is_compressed), gradients)


def _broadcast(call: Call, node: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    is_root = _core.placement().rank == call.root
    totals = run(call.backward("allreduce", op_for_copies(call.follows_horovod)), gradients)
    # Fresh zeros would disconnect the allreduce from the graph.
    return [tf.where(is_root, total, tf.zeros_like(total)) for total in totals]


def _allgather(call: Call, node: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    (total,) = run(call.backward("allreduce", op_for_copies(call.follows_horovod)), gradients)
    return [tf.split(total, node.outputs[1], num=call.group_size)[call.group_rank]]


def _alltoall(call: Call, node: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    back, _ = run(call.backward("alltoall"), [*gradients, node.outputs[1]])
    return [tf.concat([back, tf.zeros_like(node.inputs[0][tf.shape(back)[0] :])], 0)]


def _reducescatter(call: Call, node: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    check_differentiable("reducescatter", call.op, _REMEDY)
    factor = reducescatter_factor(call.op, call.group_size, call.follows_horovod)
    scaled = tf.convert_to_tensor(gradients[0]) * (call.prescale * call.postscale * factor)
    gathered, came = run(call.backward("allgather"), [scaled])
    # Zeros go where the shares of ranks that have joined belong.
    shape = tf.shape(node.inputs[0], tf.int64)
    size = call.group_size
    shares = (shape[0] - tf.range(size, dtype=tf.int64) + size - 1) // size
    return [tf.scatter_nd(tf.where(tf.repeat(came > 0, shares)), gathered, shape)]


_RULES = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "alltoall": _alltoall,
    "reducescatter": _reducescatter,
}
