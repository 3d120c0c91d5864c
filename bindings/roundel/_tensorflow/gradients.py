"""The collectives' gradients. The rules are Horovod's: see docs/collectives.md."""

from typing import Any

import tensorflow as tf

from roundel import _core
from roundel._basics import Average, Sum
from roundel._compiled import Call
from roundel._tensorflow.bridge import OP_TYPE, run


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
    back = call.backward("allreduce").reducing(call.op, call.prescale, call.postscale)
    return run(back.but(is_compressed=call.is_compressed), gradients)


def _broadcast(call: Call, node: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    is_root = _core.placement().rank == call.root
    means = run(call.backward("allreduce", Average), gradients)
    # Fresh zeros would disconnect the allreduce from the graph.
    return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in means]


def _allgather(call: Call, node: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    (mean,) = run(call.backward("allreduce", Average), gradients)
    return [tf.split(mean, node.outputs[1], num=call.group_size)[call.group_rank]]


def _alltoall(call: Call, node: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    back, _ = run(call.backward("alltoall"), [*gradients, node.outputs[1]])
    return [tf.concat([back, tf.zeros_like(node.inputs[0][tf.shape(back)[0] :])], 0)]


def _reducescatter(call: Call, node: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    if call.op not in (Average, Sum):
        raise NotImplementedError("reducescatter has a gradient for Average and Sum only")
    factor = call.prescale * call.postscale * (call.group_size if call.op == Sum else 1)
    gathered, came = run(call.backward("allgather"), [gradients[0] * factor])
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
