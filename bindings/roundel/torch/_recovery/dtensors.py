"""DTensors, as FSDP2 and tensor parallelism make them. Their module is slow to import."""

import sys
from typing import Any

import torch


def is_dtensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(type(value), "full_tensor")


def whole_of(tensor: Any) -> torch.Tensor:
    """All of a tensor. For a DTensor it is collective among the ranks of its mesh."""
    if not is_dtensor(tensor):
        return torch.as_tensor(tensor)
    # With CPU offload, the shards are not where the mesh can send them.
    whole = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return torch.as_tensor(whole.wait() if hasattr(whole, "wait") else whole)


def laid_out_like(model: Any, whole: torch.Tensor) -> torch.Tensor:
    """Return `whole` with the device and sharding of `model`. For a DTensor it is collective."""
    if not is_dtensor(model):
        return whole.to(model.device)
    module = sys.modules[type(model).__module__]
    # Without placements every rank gets all, as suits a summary such as Adafactor's rows.
    placements = model.placements if whole.shape == model.shape else None
    shared: torch.Tensor = module.distribute_tensor(whole, model.device_mesh, placements)
    return shared.to(model.device)


def averaged_like(model: Any, local: torch.Tensor) -> torch.Tensor:
    """The mean of the mesh's tensors, shared out as the DTensor `model` is. It is collective."""
    module, mesh = sys.modules[type(model).__module__], model.device_mesh
    terms = module.DTensor.from_local(local / mesh.size(), mesh, [module.Partial()] * mesh.ndim)
    mean: torch.Tensor = terms.redistribute(mesh, model.placements)
    return mean.to(model.device)
