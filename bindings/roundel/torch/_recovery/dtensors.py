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
    whole = tensor.full_tensor()
    return torch.as_tensor(whole.wait() if hasattr(whole, "wait") else whole)


def laid_out_like(model: Any, whole: torch.Tensor) -> torch.Tensor:
    """`whole` on the device of `model`, and shared out as that is. It is collective likewise."""
    whole = whole.to(model.device)
    if not is_dtensor(model):
        return whole
    module = sys.modules[type(model).__module__]
    # Without placements every rank gets all, as suits a summary such as Adafactor's rows.
    placements = model.placements if whole.shape == model.shape else None
    shared: torch.Tensor = module.distribute_tensor(whole, model.device_mesh, placements)
    return shared
