"""Keeps ranks equal: with the same gradients, they also need the same weights and rate."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from roundel import _callers
from roundel._compat.keras import variables_of
from roundel._reduction import Reduction
from roundel.keras import _weights
from roundel.keras._backends import BACKEND

# Each rank's batches move these in their own way, so a difference deserves no warning.
_STATISTICS = "/moving_mean", "/moving_variance"


class Agreement:
    """Synchronises and checks the weights and the learning rate of one optimizer.

    Its methods are collective, and for one thread at a time.
    """

    def __init__(self, optimizer: Any, reduction: Reduction, name: Callable[[], str]) -> None:
        self.is_synced = False
        self.announced_root: int | None = None  # of a broadcast callback that has yet to send
        self.kept_by_callback: set[Hashable] = set()
        self.model: Callable[[], Any] = lambda: None
        self._optimizer = optimizer
        self._reduction = reduction
        self._name = name

    def belongs_to(self, model: Any) -> None:
        self.model = weakref.ref(model)

    def local_keys(self) -> set[Hashable]:
        """The keys of the variables that each rank keeps for itself."""
        local = self._reduction.local_keys() | self.kept_by_callback
        return local | BACKEND.TENSORS.kept_by_tapes()

    def sync_weights_from_step(self) -> None:
        """`sync_weights()`, once the variables have values. Tracers are checked instead."""
        optimizer, trainable, others = self._parts()
        BACKEND.outside_trace(self.sync_weights, [*optimizer.variables, *trainable, *others])
        shared = _weights.all_but(self.local_keys(), trainable)
        BACKEND.check_traced(shared, f"{self._name()}.check", self._reduction.options.process_set)

    def sync_weights(self) -> None:
        """Give all ranks the weights and the state of one, with a warning if they differed."""
        name, process_set = f"{self._name()}.weights", self._reduction.options.process_set
        lowest = min(_weights.gather_by_rank(None, name, process_set))
        root = lowest if self.announced_root is None else self.announced_root
        changed = [label for label in self.copy_from(root) if not label.endswith(_STATISTICS)]
        by_rank = _weights.gather_by_rank(changed[:1], name, process_set)
        differing = [label for labels in by_rank.values() for label in labels]
        if differing and self.announced_root is None:
            self._warn(differing[0], root)
        self.is_synced, self.announced_root = True, None

    def copy_from(self, root: int) -> list[str]:
        """Take the weights and the state of `root`, and return the labels of those that change."""
        name, process_set = f"{self._name()}.weights", self._reduction.options.process_set
        optimizer, trainable, others = self._parts()
        local = self.local_keys()
        weights = _weights.all_but(local, [*trainable, *others])
        return [
            *_weights.copy_from(root, weights, name, process_set),
            *_weights.copy_state_from(root, optimizer, trainable, local, name, process_set),
        ]

    def check_rates(self) -> None:
        parts = getattr(self._optimizer, "optimizers", [self._optimizer])  # of a MultiOptimizer
        own = ", ".join(f"{float(_weights.on_host(part.learning_rate)):.8g}" for part in parts)
        rates = _weights.gather_by_rank(
            own, f"{self._name()}.rate", self._reduction.options.process_set
        )
        first, rate = next(iter(rates.items()))
        for rank, other in rates.items():
            if other != rate:
                raise BACKEND.TENSORS.mismatch(
                    f"the learning rate is {rate} on rank {first} but {other} on rank {rank}, so "
                    "their weights would drift apart. Give every rank the same callbacks for the "
                    "learning rate. If such a callback reads a value that another callback logs, "
                    "put callbacks.MetricAverageCallback() between the two"
                )

    def _parts(self) -> tuple[Any, list[Any], list[Any]]:
        model = self.model()
        if model is None:
            return self._optimizer, list(variables_of(self._optimizer)), []
        return model.optimizer, model.trainable_variables, model.non_trainable_weights

    def _warn(self, label: str, root: int) -> None:
        remedy = (
            "Only the optimizer's variables are copied, so broadcast any frozen weights yourself."
            if self.model() is None
            else "Give every rank the same seed, or pass "
            "callbacks.BroadcastGlobalVariablesCallback(0) to fit()."
        )
        _callers.warn(
            f"the ranks have different weights ('{label}' is the first that differs), so all now "
            f"take those of rank {root}. {remedy}"
        )
