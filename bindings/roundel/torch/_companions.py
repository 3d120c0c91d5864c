"""Finds an optimizer's schedulers and the GradScaler, so that join() can bring them up to date.

The ranks match these objects by class name. A class with several instances is ambiguous and is
skipped. If such an object lags behind, the checks of learning rates and weights report it.
"""

import warnings
from collections import Counter
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from roundel._compat.torch import is_scaling
from roundel.torch._instances import GradScaler, instances_of

# Each scheduler's count and each scaler's state, by class.
Progress = tuple[dict[str, int], dict[str, dict[str, Any]]]


class Companions:
    """The schedulers of one optimizer, and the GradScalers that are enabled."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        schedulers = [
            one
            for one in instances_of(LRScheduler)
            if vars(one).get("optimizer") is optimizer and hasattr(one, "last_epoch")
            if not isinstance(one, ReduceLROnPlateau)
        ]
        # A chained scheduler steps the ones inside it, so outer schedulers go first.
        self._schedulers = _only_ones(sorted(schedulers, key=_depth, reverse=True))
        self._scalers = _only_ones(list(filter(is_scaling, instances_of(GradScaler))))

    def progress(self) -> Progress:
        return (
            {kind: one.last_epoch for kind, one in self._schedulers.items()},
            {kind: one.state_dict() for kind, one in self._scalers.items()},
        )

    def advance_to(self, progress: Progress) -> None:
        """Catch up with another rank's `progress()`.

        Schedulers are stepped and not loaded, because their state may hold unpicklable objects.
        """
        counts, states = progress
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for kind, scheduler in self._schedulers.items():
                for _ in range(int(counts.get(kind, -1) - scheduler.last_epoch)):
                    scheduler.step()
        for kind in self._scalers.keys() & states.keys():
            self._scalers[kind].load_state_dict(states[kind])


def _depth(scheduler: LRScheduler, outer: tuple[LRScheduler, ...] = ()) -> int:
    """Return how deeply schedulers are nested in this one, counting itself."""
    held = [
        item
        for value in vars(scheduler).values()
        for item in (value if isinstance(value, list | tuple) else [value])
        if isinstance(item, LRScheduler) and item not in outer
    ]
    return 1 + max((_depth(one, (*outer, scheduler)) for one in held), default=0)


def _only_ones(objects: list[Any]) -> dict[str, Any]:
    """Return, by class name, the objects that are the only instance of their class."""
    by_kind = [(type(one).__name__, one) for one in objects]
    counts = Counter(kind for kind, _ in by_kind)
    return {kind: one for kind, one in by_kind if counts[kind] == 1}
