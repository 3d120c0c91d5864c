"""Metrics over the samples of all ranks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from roundel._objects import allgather_object


def average_metric(total: Any, count: Any) -> Any:
    """Return the mean of a metric over the samples of all ranks.

    The result is the sum of the ranks' totals divided by the sum of their counts, so it is exact
    even if the ranks have different numbers of samples. Every rank must call this. A rank that had
    no samples passes zeros, or an empty dict.

    ```python
    accuracy = hvd.average_metric(correct, seen)
    means = hvd.average_metric({"loss": summed_loss, "accuracy": correct}, seen)
    ```

    Args:
        total: The sum of the metric over this rank's samples, not its mean. It is a number, a
            tensor, an array, or a dict of those.
        count: The number of samples in that sum. It may be an array, such as a count for each
            class.

    Returns:
        The same value on every rank. It is a float for a number, a float64 NumPy array for a tensor
            or an array, and a dict of those for a dict.

    Raises:
        ValueError: The count is 0 on every rank, or the ranks pass different shapes.
    """
    if isinstance(count, Mapping):
        raise TypeError("average_metric(): count cannot be a dict; make one call for each count")
    if isinstance(total, Mapping):
        own = {key: _exact(value) for key, value in total.items()}
    else:
        own = {None: _exact(total)}
    parts = [part for part in allgather_object((own, _exact(count)), "average_metric") if part]
    counts = _sum([count for _, count in parts])
    if not counts.any():
        raise ValueError("average_metric(): the count is 0 on every rank, so there is no mean")
    keys = dict.fromkeys(key for totals, _ in parts for key in totals)
    with np.errstate(invalid="ignore", divide="ignore"):  # a class that has no samples
        means = {key: _sum([totals.get(key, 0) for totals, _ in parts]) / counts for key in keys}
    results = {key: mean if np.ndim(mean) else float(mean) for key, mean in means.items()}
    if list(results) == [None]:
        return results[None]
    return {key: value for key, value in results.items() if key is not None}


def _exact(value: Any) -> np.ndarray[Any, Any]:
    return np.asarray(value.tolist() if hasattr(value, "tolist") else value, np.float64)


def _sum(terms: list[Any]) -> np.ndarray[Any, Any]:
    """Add the terms with one rounding, so that the sum does not depend on their order."""
    shapes = {np.shape(term) for term in terms if np.ndim(term) or term != 0}
    if len(shapes) > 1:
        raise ValueError(
            f"average_metric(): the ranks pass different shapes, {sorted(map(list, shapes))}. "
            "Every rank must pass the same shape; if the arrays come from bincount(), give it a "
            "minlength"
        )
    stacked = np.stack(np.broadcast_arrays(*terms))
    if stacked.size == 0 or not np.isfinite(stacked).all():
        return np.asarray(stacked.sum(0))
    return np.asarray(np.apply_along_axis(math.fsum, 0, stacked))
