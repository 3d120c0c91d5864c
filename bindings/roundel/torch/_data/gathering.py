"""Puts the ranks' predictions back into the order of the data set."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader

from roundel._compat.torch import tree_map_only
from roundel._objects import allgather_object
from roundel.torch._data.loader import is_sharded, position_of
from roundel.torch._data.shares import PreparedShare

Rows = TypeVar("Rows", torch.Tensor, np.ndarray[Any, Any], list[Any])


def gather_predictions(predictions: Rows, loader: DataLoader[Any]) -> Rows:
    """Return all ranks' predictions on every rank, one for each sample, in the data set's order.

    Every rank must call it, after its evaluation loop.

    ```python
    loader = hvd.prepare(test_loader, evaluation=True)
    predictions = []
    for images, _ in loader:
        predictions += model(images).argmax(1).tolist()
    predictions = hvd.gather_predictions(predictions, loader)
    ```

    Args:
        predictions: A tensor, a NumPy array or a list, with one row or item for each sample that
            this rank got in the last pass over `loader`. A rank that got none may pass an empty
            list.
        loader: The loader that `prepare(..., evaluation=True)` returned.

    Returns:
        A tensor, an array or a list, like `predictions`. Tensors are on the CPU. For an iterable
            data set with `split="own"`, the ranks' predictions follow each other in rank order.

    Raises:
        ValueError: The loader was not prepared for evaluation, or a rank passed more or fewer
            predictions than it had samples.
        TypeError: `predictions` is of another type, such as a dict.
    """
    position = position_of(loader) if is_sharded(loader) else None
    share = position.share if position else None
    if position is None or not isinstance(share, PreparedShare) or share.is_training:
        raise ValueError(
            "gather_predictions() needs a loader from prepare(evaluation=True), which gives out "
            "each sample once"
        )
    if not isinstance(predictions, torch.Tensor | np.ndarray | list):
        kind = type(predictions).__name__
        raise TypeError(
            f"predictions is a {kind}, but must be a tensor, an array or a list. Call "
            "gather_predictions() once for each of its parts"
        )
    places = None  # for a stream that each rank has its own of
    if position.newest is None or share.places is not None:
        batches = (share.places or [])[: position.newest.batches if position.newest else 0]
        places = list(itertools.chain.from_iterable(batches))
    own = _portable(predictions), places
    parts, all_places = zip(*allgather_object(own, "gather_predictions"), strict=True)
    for rank, (part, its_places) in enumerate(zip(parts, all_places, strict=True)):
        if its_places is not None and len(part) != len(its_places):
            raise ValueError(
                f"rank {rank} has had {len(its_places)} sample(s), but passes {len(part)} "
                "prediction(s). Pass one row or item for each sample: concatenate the batches' "
                "results first, with torch.cat() or list.extend()"
            )
    whole = _joined([part for part in parts if len(part)] or parts[:1])
    if places is None:
        return whole  # type: ignore[no-any-return]
    keys = list(itertools.chain.from_iterable(all_places))
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return [whole[at] for at in order] if isinstance(whole, list) else whole[order]  # type: ignore[return-value]


def _portable(value: Any) -> Any:
    """A view of a tensor would be pickled with all of its base, and with its rank's device."""
    return tree_map_only(torch.Tensor, lambda one: one.detach().to("cpu", copy=True), value)


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], list):
        return list(itertools.chain.from_iterable(parts))
    return (torch.cat if isinstance(parts[0], torch.Tensor) else np.concatenate)(list(parts))
