"""Lets TorchMetrics gather its states from ranks that have seen different numbers of samples.

TorchMetrics runs one collective for each item of a list state. It therefore hangs if the lists
differ in length, as those of MeanAveragePrecision and the retrieval metrics do, and it cannot tell
the dtype and shape of an empty list's items.

Under the process group that prepare() creates, data that every rank has iterated over in full is
counted once, as it would be in a single process.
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

from roundel import _session
from roundel._compat.torchmetrics import STATE_GATHERING, UPDATE_COUNT, reductions_of

_HAS_SHARE = "_roundel_has_share"  # set on a metric that a loop over a prepared loader has updated

# Holds the argument of adapt(). Like the patches, it outlives shutdown().
_is_implicit: list[Callable[[object], bool]] = []


def adapt(is_implicit: Callable[[object], bool]) -> None:
    """Patch Metric for prepare(). `is_implicit` tells whether prepare() created a given group."""
    allow_uneven_states()
    if _is_implicit:
        return
    _is_implicit.append(is_implicit)
    stock = Metric.__setattr__

    def set_attribute(metric: Metric, name: str, value: Any) -> None:
        stock(metric, name, value)
        if name == UPDATE_COUNT and (not value or _session.current.batch is not None):
            vars(metric)[_HAS_SHARE] = bool(value)

    Metric.__setattr__ = set_attribute  # type: ignore[method-assign, assignment]


@functools.cache
def allow_uneven_states() -> None:
    """Patch Metric's gather for good, since `compute()` may be called after training has ended."""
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
    distributed.all_gather_object(
        every, (metric.update_called, own, vars(metric).get(_HAS_SHARE)), group
    )
    ranks = [states for is_updated, states, _ in every if is_updated] or [one[1] for one in every]
    may_be_whole = any(test(group) for test in _is_implicit) and not any(one[2] for one in every)
    if may_be_whole and all(_are_alike(one, ranks[0]) for one in ranks[1:]):
        ranks = ranks[:1]
    for name, reduce in reductions.items():
        parts = [states[name] for states in ranks]
        parts = apply_to_collection(parts, Tensor, lambda one: one.to(metric.device))
        is_list = not isinstance(parts[0], Tensor)
        state = [item for part in parts for item in part] if is_list else torch.stack(parts)
        setattr(metric, name, reduce(state) if reduce is not None and len(state) else state)


def _are_alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    try:
        torch.testing.assert_close(one, other, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def _compact(state: Any, reduce: object) -> Any:
    """A copy on the CPU, since a view would be pickled with all of its base."""
    if reduce is dim_zero_cat and isinstance(state, list) and state:
        state = [dim_zero_cat(state)]
    return apply_to_collection(state, Tensor, lambda one: one.detach().to("cpu", copy=True))
