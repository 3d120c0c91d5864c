"""Broadcasts values whose structure only the root knows: nested state, and gradients."""

import io
import pickle
from typing import Any

import cloudpickle
import torch

from roundel import _core
from roundel._objects import gather_bytes
from roundel._process_sets import ProcessSet, id_of
from roundel.torch._gpu import device
from roundel.torch._state import broadcast_named


class _TensorLifter(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a structure without its tensors' data, which is then broadcast without a copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return None
        self.tensors.append(value)
        # "meta" allocates nothing, and gives the dense strides that a copy would have.
        strides = torch.empty_like(value, device="meta").stride()
        return tuple(value.shape), strides, value.dtype, value.is_cuda


class _TensorAllocator(pickle.Unpickler):
    """Unpickles what _TensorLifter wrote, with an empty tensor to receive each one's data."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []

    def persistent_load(self, pid: Any) -> torch.Tensor:
        shape, strides, dtype, is_cuda = pid
        target = device() if is_cuda else "cpu"
        self.tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=target))
        return self.tensors[-1]


def broadcast_structure(value: Any, root_rank: int, name: str, process_set: ProcessSet) -> Any:
    """Return the root's `value`, which may hold tensors at any depth."""
    is_root = _core.placement().rank == root_rank
    pickled = io.BytesIO()
    lifter = _TensorLifter(pickled)
    failure = ""
    if is_root:
        try:
            lifter.dump(value)
        except Exception as error:  # the others are waiting, and must hear of it too
            failure = f"{type(error).__name__}: {error}"
    failure = b"".join(gather_bytes(failure.encode(), name, process_set)).decode()
    if failure:
        raise _core.CollectiveError(f"rank {root_rank} cannot pickle its state: {failure}")

    skeleton = b"".join(gather_bytes(pickled.getvalue(), name, process_set))
    tensors = lifter.tensors
    if not is_root:
        allocator = _TensorAllocator(io.BytesIO(skeleton))
        value, tensors = allocator.load(), allocator.tensors
    broadcast_named([("", tensor) for tensor in tensors], root_rank, name, id_of(process_set))
    return value


def broadcast_gradients(
    params: list[torch.Tensor], root_rank: int, name: str, process_set: ProcessSet
) -> None:
    """Make every rank's gradients those of the root, which may have clipped or dropped some."""
    # Dense gradients are broadcast in place below, so here they are only marked.
    outline = [
        gradient if (gradient := param.grad) is None or gradient.is_sparse else "dense"
        for param in params
    ]
    outline = broadcast_structure(outline, root_rank, name, process_set)
    dense = []
    for param, entry in zip(params, outline, strict=True):
        if not isinstance(entry, str):
            param.grad = entry
            continue
        if param.grad is None or param.grad.is_sparse:
            param.grad = torch.empty_like(param)
        dense.append(("", param.grad))
    broadcast_named(dense, root_rank, name, id_of(process_set))
