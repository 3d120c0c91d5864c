"""Lets TorchMetrics gather from ranks that have had different numbers of samples.

Its own way takes one collective for each item of a list, and so hangs if the lists differ in
length, as those of MeanAveragePrecision and the retrieval metrics then do. Nor can it tell the
dtype and shape of an empty list's items.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, distributed
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from roundel._compat.torchmetrics import STATE_GATHERING, reductions_of


@functools.cache
def allow_uneven_states() -> None:
    """This lasts, since a program may call `compute()` after the Trainer has returned."""
    stock = getattr(*STATE_GATHERING)

    def gather(
        metric: Metric, dist_sync_fn: Callable[..., Any] = gather_all_tensors, **options: Any
    ) -> None:
        group = options.get("process_group") or metric.process_group
        if dist_sync_fn is gather_all_tensors and distributed.get_backend(group) == "roundel":
            _gather_states(metric, group)
        else:
            stock(metric, dist_sync_fn, **options)

    setattr(*STATE_GATHERING, gather)


def _gather_states(metric: Metric, group: Any) -> None:
    """Replace each state by its reduction over the ranks that have had an `update()`."""
    reductions = reductions_of(metric)
    own = {name: _compact(getattr(metric, name), reduce) for name, reduce in reductions.items()}
    every: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(every, (metric.update_called, own), group)
    ranks = [states for is_updated, states in every if is_updated] or [one for _, one in every]
    for name, reduce in reductions.items():
        parts = [states[name] for states in ranks]
        parts = apply_to_collection(parts, Tensor, lambda one: one.to(metric.device))
        is_list = not isinstance(parts[0], Tensor)
        state = [item for part in parts for item in part] if is_list else torch.stack(parts)
        setattr(metric, name, reduce(state) if reduce is not None and len(state) else state)


def _compact(state: Any, reduce: object) -> Any:
    """A copy on the CPU, since a view would be pickled with all of its base."""
    if reduce is dim_zero_cat and isinstance(state, list) and state:
        state = [dim_zero_cat(state)]
    return apply_to_collection(state, Tensor, lambda one: one.detach().to("cpu", copy=True))
