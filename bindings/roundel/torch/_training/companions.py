"""An optimizer's schedulers and the GradScaler, which count steps too.

It knows nothing of them, so they are searched for, and told apart by class. Where a class has
several, they are left out; if they lag, that shows as learning rates or weights that differ.
"""

import gc
import warnings
from collections import Counter
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from roundel.torch._training.give_way import scaler_class

# Each scheduler's count and each scaler's state, by class.
Progress = tuple[dict[str, int], dict[str, dict[str, Any]]]


class Companions:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        schedulers, scalers, scaler = [], [], scaler_class()
        for candidate in gc.get_objects():
            kind = type(candidate)
            if issubclass(kind, LRScheduler) and not issubclass(kind, ReduceLROnPlateau):
                if vars(candidate).get("optimizer") is optimizer and hasattr(
                    candidate, "last_epoch"
                ):
                    schedulers.append(candidate)
            elif issubclass(kind, scaler) and candidate.is_enabled():
                scalers.append(candidate)
        # One that holds others steps them, so it goes first.
        self._schedulers = _only_ones(sorted(schedulers, key=_depth, reverse=True))
        self._scalers = _only_ones(scalers)

    def progress(self) -> Progress:
        return (
            {kind: one.last_epoch for kind, one in self._schedulers.items()},
            {kind: one.state_dict() for kind, one in self._scalers.items()},
        )

    def advance_to(self, progress: Progress) -> None:
        """Schedulers are stepped and not loaded, since their state may hold any object."""
        counts, states = progress
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for kind, scheduler in self._schedulers.items():
                for _ in range(int(counts.get(kind, -1) - scheduler.last_epoch)):
                    scheduler.step()
        for kind in self._scalers.keys() & states.keys():
            self._scalers[kind].load_state_dict(states[kind])


def _depth(scheduler: LRScheduler, outer: tuple[LRScheduler, ...] = ()) -> int:
    held = [
        item
        for value in vars(scheduler).values()
        for item in (value if isinstance(value, list | tuple) else [value])
        if isinstance(item, LRScheduler) and item not in outer
    ]
    return 1 + max((_depth(one, (*outer, scheduler)) for one in held), default=0)


def _only_ones(objects: list[Any]) -> dict[str, Any]:
    by_kind = [(type(one).__name__, one) for one in objects]
    counts = Counter(kind for kind, _ in by_kind)
    return {kind: one for kind, one in by_kind if counts[kind] == 1}
