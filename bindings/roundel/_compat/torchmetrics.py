"""The private names of TorchMetrics, from 1.0 on."""

from typing import Any

import torchmetrics

STATE_GATHERING = torchmetrics.Metric, "_sync_dist"  # (dist_sync_fn, process_group=)
UPDATE_COUNT = "_update_count"  # an attribute that update() raises, and reset() sets to 0


def reductions_of(metric: torchmetrics.Metric) -> dict[str, Any]:
    """The `dist_reduce_fx` of each state, as a function or None."""
    return metric._reductions


def forget_result(metric: torchmetrics.Metric) -> None:
    """Make the next `compute()` gather again, as it does after an `update()`."""
    metric._computed = None
