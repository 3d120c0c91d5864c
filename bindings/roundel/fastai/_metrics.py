"""Makes a Learner's metrics cover the batches of all ranks."""

from collections.abc import Iterable
from typing import Any

from fastai.learner import AvgLoss, AvgMetric, ValueMetric
from fastai.torch_core import to_detach, to_device

import roundel.torch as hvd


class MetricsOverRanks:
    """Combines the ranks' metrics, for one pass over a loader.

    Means are merged at the end. There is no general way to merge any other metric's state, so those
    metrics are fed the other ranks' batches too.
    """

    def __init__(self, learn: Any, metrics: Iterable[Any]) -> None:
        self._learn = learn
        self._means = [one for one in metrics if isinstance(one, AvgLoss | AvgMetric)]
        merged = AvgLoss, AvgMetric, ValueMetric
        self._others = [one for one in metrics if not isinstance(one, merged)]
        self._fields = ["pred", "yb", "loss"]
        if any(not type(one).__module__.startswith("fastai.") for one in self._others):
            self._fields.append("xb")  # which is large, and read by none of fastai's own

    def after_batch(self) -> None:
        if self._others:
            learn = self._learn
            batch = {name: to_detach(getattr(learn, name), gather=False) for name in self._fields}
            self._exchange(batch)

    def after_pass(self) -> None:
        while self._others and self._exchange(None):
            pass
        own = [(metric.total, metric.count) for metric in self._means]
        every = hvd.allgather_object(own, "fastai's means")
        for metric, parts in zip(self._means, zip(*every, strict=True), strict=True):
            metric.total = sum(total for total, _ in parts)
            metric.count = sum(count for _, count in parts)

    def _exchange(self, batch: dict[str, Any] | None) -> bool:
        """Feed the metrics the other ranks' batches, and return whether any rank had one."""
        batches = hvd.allgather_object(batch, "fastai's predictions")
        attributes = vars(self._learn)
        own = {name: attributes.get(name) for name in self._fields}
        device = next(self._learn.model.parameters()).device
        for rank, other in enumerate(batches):
            if other is not None and rank != hvd.rank() and len(other["yb"]):
                attributes.update(to_device(other, device))
                for metric in self._others:
                    metric.accumulate(self._learn)
        attributes.update(own)
        return any(batches)
