"""The ranks that train a model together."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import keras

from roundel import _core
from roundel._process_sets import ProcessSet, global_process_set
from roundel.keras import _roll_call, _weights
from roundel.keras._replica import Replica, replica_of


@dataclass(eq=False)
class Peers:
    """A model, and its optimizers that reduce over more than this rank."""

    model: Any
    replicas: list[Replica]

    @property
    def process_set(self) -> ProcessSet:
        return self.replicas[0].reduction.options.process_set

    def local_keys(self) -> set[Hashable]:
        return {key for replica in self.replicas for key in replica.agreement.local_keys()}

    def gather(self, value: Any, name: str) -> dict[int, Any]:
        """Each rank's value, by global rank. It leaves out ranks that have joined."""
        own = value, _roll_call.is_open(self.process_set)
        pairs = _weights.gather_by_rank(own, name, self.process_set)
        # Finish any open roll call, or the watchdog would report the ranks that it waits for.
        if any(is_open for _, is_open in pairs.values()):
            _roll_call.are_all_here(self.process_set)
        return {rank: value for rank, (value, _) in pairs.items()}


def peers_of(model: Any) -> Peers | None:
    """None, unless the model has a distributed optimizer and this rank shares it with others."""
    if model is None or not _core.is_initialized():
        return None
    replicas = [
        replica
        for replica in replicas_in(model)
        # A model may still be evaluated after its process set has been removed.
        if replica.reduction.options.process_set.process_set_id is not None
        and replica.reduction.has_peers()
    ]
    return Peers(model, replicas) if replicas else None


def replicas_in(model: Any) -> list[Replica]:
    """The Replicas of compile()'s optimizer, of its parts, and of others such as a GAN's."""
    replicas = []
    for optimizer in getattr(model, "optimizer", None), *vars(model).values():
        if isinstance(optimizer, keras.optimizers.Optimizer):
            parts = getattr(getattr(optimizer, "inner_optimizer", optimizer), "optimizers", ())
            replicas += [*map(replica_of, [optimizer] if replica_of(optimizer) else parts)]
    return list(dict.fromkeys(filter(None, replicas)))


def ranks_that_train(model: Any) -> ProcessSet:
    """The process set of the model's optimizer if this rank is in it, and otherwise all ranks."""
    sets = [replica.reduction.options.process_set for replica in replicas_in(model)]
    return sets[0] if sets and sets[0].included() else global_process_set
