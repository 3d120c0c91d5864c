"""Moves a batch, of whatever structure, to a device."""

import copy
from collections.abc import MutableMapping
from typing import Any

import torch


def moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if callable(getattr(batch, "to", None)):  # such as a PackedSequence, which knows better
        return batch.to(device)
    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        result.update({key: moved(value, device) for key, value in batch.items()})
        return result
    if isinstance(batch, list | tuple):
        items = [moved(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
