"""Moves a batch, of whatever structure, to a device."""

import copy
import dataclasses
from collections.abc import MutableMapping
from types import SimpleNamespace
from typing import Any

import torch


def moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if callable(getattr(batch, "to", None)):  # such as a PackedSequence, which knows better
        result = batch.to(device)
        return batch if result is None else result
    if isinstance(batch, SimpleNamespace) or dataclasses.is_dataclass(type(batch)):
        result = copy.copy(batch)
        for name in getattr(batch, "__dict__", None) or getattr(batch, "__slots__", ()):
            object.__setattr__(result, name, moved(getattr(batch, name), device))  # if frozen too
        return result
    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        result.update({key: moved(value, device) for key, value in batch.items()})
        return result
    if isinstance(batch, list | tuple):
        items = [moved(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
