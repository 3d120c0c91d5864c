"""The one JAX primitive behind every collective, and its rules for jit, grad and vmap.

It has an ordered effect. So XLA runs a program's collectives in the order in which they were
written, and drops none, whatever else differs between the ranks' programs.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from roundel import _core
from roundel._basics import Adasum, Average, Sum
from roundel._compat.jax import Effect, abstract_token, register_effects, runtime_tokens
from roundel._compiled import Call

_TARGET = "roundel_collective"
_primitive = core.Primitive(_TARGET)
_primitive.multiple_results = True


class _Collective(Effect):
    """The effect of a collective. JAX quotes its repr when it refuses a sharded function."""

    def __repr__(self) -> str:
        return (
            "Roundel's collectives, which need one device: start a rank for each device, and do "
            "not shard this function"
        )


class _InOrder(_Collective):
    """The ordered form of that effect."""


_IN_ORDER = _InOrder()
# With an ordered effect alone, a function that was compiled ahead of time would lose its token.
_EFFECTS = {_IN_ORDER, _Collective()}
register_effects(_Collective, ordered=_InOrder)

jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(is_for_gpu=False), platform="cpu")
jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(is_for_gpu=True), platform="CUDA")


def run(call: Call, arrays: Sequence[Any]) -> list[jax.Array]:
    """Run an allreduce, a broadcast or an allgather of all the arrays, as one operation."""
    return _primitive.bind(*arrays, call=call.but(labels=tuple(call.labels))) if arrays else []


@functools.partial(jax.jit, static_argnums=0)
def _compiled(call: Call, *arrays: Any) -> list[jax.Array]:
    return run(call, arrays)


def wait_for_dispatched() -> None:
    """Wait for the collectives that this thread has dispatched through JAX, and raise any error."""
    token = runtime_tokens.current_tokens.get(_IN_ORDER)
    try:
        if token is not None:
            token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        runtime_tokens.clear()  # or the token would fail every later call
        raise


def _run_now(*arrays: Any, call: Call) -> list[jax.Array]:
    wait_for_dispatched()
    with jax.disable_jit(False):
        results: list[jax.Array] = _compiled(call, *arrays)
    wait_for_dispatched()
    return results


def _shapes(*inputs: Any, call: Call) -> tuple[list[Any], set[_Collective]]:
    if call.is_elementwise:
        return [one.update(weak_type=False) for one in inputs], _EFFECTS
    shapes = [(one.shape[0] * call.group_size, *one.shape[1:]) for one in inputs]
    outputs = [
        jax.core.ShapedArray(shape, one.dtype) for shape, one in zip(shapes, inputs, strict=True)
    ]
    return outputs, _EFFECTS


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    if call.kind == "allgather" and len(operands) > 1:
        gather = functools.partial(_gather_as_bytes, call)
        return mlir.lower_fun(gather, multiple_results=True)(context, *operands)
    if call.kind == "allgather":  # the runtime lets the rows differ, but XLA's result has a size
        call = call.but(labels=[f"{call.labels[0]} with {context.avals_in[0].shape[0]} row(s)"])
    with_token = context.replace(
        avals_in=[abstract_token, *context.avals_in], avals_out=[abstract_token, *context.avals_out]
    )
    in_place = range(1, len(operands) + 1) if call.is_elementwise else ()
    rule = jax.ffi.ffi_lowering(
        _TARGET, has_side_effect=True, operand_output_aliases={index: index for index in in_place}
    )
    token, *results = rule(
        with_token, context.tokens_in.get(_IN_ORDER), *operands, call=call.text()
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_IN_ORDER: token})))
    return results


def _gather_as_bytes(call: Call, *arrays: jax.Array) -> list[jax.Array]:
    parts = [array.reshape(-1).view(jnp.uint8) for array in arrays]
    pairs = zip(call.labels, arrays, strict=True)
    label = ", ".join(f"{label} {array.dtype}{list(array.shape)}" for label, array in pairs)
    (rows,) = run(call.but(labels=[f"{label}, as bytes"]), [jnp.concatenate(parts)[None]])
    ends = itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))
    return [
        rows[:, begin:end].view(array.dtype).reshape(call.group_size * len(array), *array.shape[1:])
        for array, (begin, end) in zip(arrays, ends, strict=True)
    ]


def _labels_at(call: Call, indices: list[int]) -> list[str]:
    return [call.labels[index] for index in indices] if call.labels else []


def _push_forward(primals: Sequence[Any], tangents: Sequence[Any], call: Call) -> Any:
    if call.op not in (Average, Sum):
        raise NotImplementedError(
            "allreduce has a gradient for Average and Sum only; put jax.lax.stop_gradient() around "
            "its input"
        )
    outputs = run(call, primals)
    # Choose by dtype, on which ranks agree, and not by which tangents this rank knows are zero.
    indices = [index for index, one in enumerate(outputs) if jnp.issubdtype(one.dtype, jnp.inexact)]
    sent = [ad.instantiate_zeros(tangents[index]) for index in indices]
    pushed = dict(zip(indices, run(call.but(labels=_labels_at(call, indices)), sent), strict=True))
    return outputs, [
        pushed[index] if index in pushed else np.zeros(one.shape, jax.dtypes.float0)
        for index, one in enumerate(outputs)
    ]


def _transpose(cotangents: Sequence[Any], *inputs: Any, call: Call) -> list[Any]:
    back = call.backward("allreduce").reducing(call.op, call.prescale, call.postscale)
    back = back.but(labels=call.labels, is_compressed=call.is_compressed)
    totals = run(back, [ad.instantiate_zeros(one) for one in cotangents])
    if call.kind == "allgather":
        totals = [jnp.split(total, call.group_size)[call.group_rank] for total in totals]
    elif call.kind == "broadcast" and _core.placement().rank != call.root:
        # Fresh zeros would disconnect the allreduce from the graph.
        totals = [jnp.where(False, total, 0) for total in totals]
    pairs = zip(inputs, totals, strict=True)
    return [total if ad.is_undefined_primal(one) else None for one, total in pairs]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], call: Call) -> Any:
    if call.op == Adasum:
        raise NotImplementedError("Adasum combines whole tensors, so it cannot be under vmap")
    to = 0 if call.is_elementwise else 1
    pairs = zip(arrays, axes, strict=True)
    moved = [array if axis is None else jnp.moveaxis(array, axis, to) for array, axis in pairs]
    return run(call, moved), [None if axis is None else to for axis in axes]


_primitive.def_impl(_run_now)
_primitive.def_effectful_abstract_eval(_shapes)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _push_forward
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
