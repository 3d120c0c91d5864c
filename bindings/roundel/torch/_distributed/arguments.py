"""Converts the arguments of torch.distributed's calls to those of the runtime."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from roundel import _core
from roundel._basics import Average, Max, Min, Product, Sum
from roundel._calls import Arithmetic
from roundel.torch._framework import FRAMEWORK

Tensors = Sequence[Tensor]

_OPS = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product}
_OPS |= zip(("BAND", "BOR", "BXOR"), _core.BITWISE_OPS, strict=True)
# By the hash of PyTorch's ReduceOp, which is its number, and is much quicker to get than its name.
OPS_BY_HASH = {
    hash(distributed.ReduceOp(getattr(distributed.ReduceOp, name))): op for name, op in _OPS.items()
}


def movable(tensor: Tensor) -> Tensor:
    """The runtime has no 8-bit floats, so a call that only moves them takes them as bytes."""
    is_float8 = tensor.element_size() == 1 and tensor.is_floating_point()
    return tensor.view(torch.uint8) if is_float8 else tensor


def single_tensor_list(tensors: Tensors | Tensor) -> Tensors:
    """As a list. Direct callers of the group, as DDP's join(), may pass a bare tensor."""
    if isinstance(tensors, Tensor):
        return [tensors]
    if len(tensors) != 1:
        raise ValueError(
            f"the list has {len(tensors)} tensors, but Roundel takes one for each call, since a "
            "rank has one device. Combine them first, or make a separate call for each"
        )
    return tensors


def all_movable(tensors: Tensors) -> Tensors:
    return [*map(movable, tensors)]


def readable(tensors: Tensors, is_async: bool) -> list[object]:
    return [FRAMEWORK.readable(tensor, is_async) for tensor in tensors]


def readable_flat(tensors: Tensors, is_async: bool) -> list[object]:
    """Export flattened tensors. PyTorch requires equal element counts across ranks, not shapes."""
    return readable([one if one.ndim == 1 else one.reshape(-1) for one in tensors], is_async)


def writable(tensors: Tensors, is_async: bool) -> list[object]:
    return [FRAMEWORK.writable(tensor, is_async) for tensor in tensors]


def is_gpu_half(tensors: Tensors) -> bool:
    """Whether these are half-precision GPU tensors, which NCCL sums in that precision."""
    return any(one.dtype in (torch.float16, torch.bfloat16) and one.is_cuda for one in tensors)


def is_async_call(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def arithmetic_of(opts: Any) -> Arithmetic:
    if opts is None:
        return Sum, 1.0, 1.0
    op = getattr(opts, "reduceOp", opts)  # a program that calls the group itself may pass the op
    if (code := OPS_BY_HASH.get(hash(op))) is not None:
        return code, 1.0, 1.0
    name = getattr(op, "op", op).name
    if name == "PREMUL_SUM":
        return Sum, float(op.__getstate__()[1]), 1.0
    raise ValueError(
        f"the roundel back end has no ReduceOp.{name}. It supports {', '.join(_OPS)} and PREMUL_SUM"
    )
