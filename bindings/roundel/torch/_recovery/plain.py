"""Converts state to the types that `torch.load(weights_only=True)` accepts, and back."""

import copy
import io
from collections import OrderedDict
from typing import Any

import numpy as np
import torch


def plain(name: str, outline: Any) -> Any:
    """Return the outline in a form that `weights_only=True` loads, or raise TypeError."""
    result, file = _convert(outline), io.BytesIO()
    try:
        torch.save(result, file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:
        raise TypeError(
            f"{name} holds {_first_unsupported(result)}, which torch.load(weights_only=True) would "
            "refuse. A checkpoint takes tensors, numbers, text, lists, tuples and dicts, and "
            "objects with state_dict() and load_state_dict(), each under a name of its own"
        ) from None
    return result


def like(live: Any, loaded: Any) -> Any:
    """`loaded`, with the kinds of dict that `live` has, such as MultiStepLR's Counter."""
    if isinstance(live, dict) and type(loaded) is dict:
        result = copy.copy(live)
        result.clear()
        for key, item in loaded.items():
            result[key] = like(live.get(key), item)
        return result
    if type(live) is type(loaded) is list and len(live) == len(loaded):
        return list(map(like, live, loaded))
    return loaded


def _convert(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(_convert, value))
    if not isinstance(value, dict):
        return value
    # A bound method, as some schedulers keep, is set up again by its object.
    items = [(_convert(key), _convert(one)) for key, one in value.items() if not _is_method(one)]
    if not isinstance(value, OrderedDict):
        return dict(items)
    ordered = OrderedDict(items)
    vars(ordered).update(vars(value))  # a model's has the versions of its modules
    return ordered


def _is_method(value: object) -> bool:
    return isinstance(getattr(value, "__self__", None), torch.optim.lr_scheduler.LRScheduler)


def _first_unsupported(value: Any) -> str:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if type(value) in (list, tuple):
        return next(filter(None, map(_first_unsupported, value)), "")
    if value is None or type(value) in (bool, int, float, str, torch.Tensor):
        return ""
    return f"an object of type {type(value).__name__}"
