"""join() for PyTorch, after which the ranks that stopped early catch up with the last."""

import gc
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from roundel import _core
from roundel._join import join_within
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, global_process_set, id_of, members_of, place_in
from roundel.torch import _gpu
from roundel.torch._state import broadcast_structure
from roundel.torch._training import naming
from roundel.torch._training.give_way import scaler_class
from roundel.torch._training.replica import Replica


def join(device: int = -1, process_set: ProcessSet = global_process_set) -> int:
    """Stand in for the other ranks' collectives, with zeros or no rows, until all have joined.

    Returns the rank that joined last. Ranks that missed steps then have its weights, optimizer
    state, schedulers and `GradScaler`. `device` is accepted and not needed.
    """
    if torch.cuda.is_initialized():
        _gpu.device()  # the zeros may be made on a thread that cannot see which GPU is current
    joined = join_within(process_set)
    # By id, so that sets which overlap do not wait for each other in a circle.
    for one_set, last in sorted(joined, key=lambda pair: id_of(pair[0])):
        _catch_up(one_set, last)
    return joined[0][1]


@dataclass(frozen=True)
class _Card:
    """What the other ranks are told of a replica."""

    name: str  # empty until its first use
    looks: tuple[object, ...]  # alike for optimizers that only their names tell apart
    rounds: int

    @staticmethod
    def of(replica: Replica) -> "_Card":
        parameters = replica.parameters
        kind = type(parameters.optimizer()).__name__
        if parameters.is_named():
            return _Card(parameters.name(), (kind, parameters.first_looks), parameters.rounds())
        return _Card("", (kind, parameters.first_looks), 0)


def _catch_up(process_set: ProcessSet, last: int) -> None:
    members, own = members_of(process_set), Replica.all_in(process_set)
    decks = allgather_object([_Card.of(replica) for replica in own], "join", process_set)
    sources = decks[members.index(last)]
    for index, source in enumerate(sources):
        if not source.name:
            continue
        naming.reserve(source.name)
        nth = sources[:index].count(source)  # optimizers over the same parameters share a name
        places = [_find(source, nth, *pair) for pair in zip(decks, members, strict=True)]
        pairs = zip(decks, places, strict=True)
        if all(place is None or deck[place].rounds == source.rounds for deck, place in pairs):
            continue
        place = places[place_in(process_set)]
        if place is not None:
            own[place].parameters.adopt_name(source.name, source.rounds)
            _copy_training_state(own[place], last)
        if None in places:  # ranks with no such optimizer stand in meanwhile
            _core.join(id_of(process_set)).wait()


def _find(source: _Card, nth: int, deck: list[_Card], rank: int) -> int | None:
    def places_named(name: str) -> list[int]:
        return [
            at for at, card in enumerate(deck) if (card.name, card.looks) == (name, source.looks)
        ]

    named, unused = places_named(source.name), places_named("")
    if named:
        return named[nth] if nth < len(named) else None
    if len(unused) > 1:
        raise _core.CollectiveError(
            f"rank {rank} called join() before it used {len(unused)} optimizers with the same "
            "parameter names and shapes, so there is no telling which weights each should get. "
            "Give their parameters different names, or wrap them with root_rank="
        )
    return unused[0] if unused else None


def _copy_training_state(replica: Replica, root: int) -> None:
    parameters = replica.parameters
    parameters.refresh()
    companions = _companions_of(parameters.optimizer())
    states = {kind: companion.state_dict() for kind, companion in companions.items()}
    replica.steps, sparse, states = broadcast_structure(
        (replica.steps, parameters.known_sparse(), states),
        root,
        "join",
        parameters.options.process_set,
    )
    parameters.adopt_sparse(sparse)
    if _core.placement().rank != root:
        for kind in companions.keys() & states.keys():
            companions[kind].load_state_dict(states[kind])
    replica.copy_from(root)


def _companions_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its schedulers and the GradScaler, by class, leaving out a class that has several.

    They count steps too, and an optimizer knows nothing of them. One that is left out and lags
    shows at the next step, as a learning rate or weights that differ.
    """
    schedulers, scalers, scaler = [], [], scaler_class()
    for candidate in gc.get_objects():
        if issubclass(type(candidate), LRScheduler | ReduceLROnPlateau):
            if getattr(candidate, "optimizer", None) is optimizer:
                schedulers.append(candidate)
        elif issubclass(type(candidate), scaler) and candidate.is_enabled():
            scalers.append(candidate)
    inner = [part for outer in schedulers for part in getattr(outer, "_schedulers", ())]
    return _only_ones([one for one in schedulers if one not in inner] + scalers)


def _only_ones(objects: Iterable[Any]) -> dict[str, Any]:
    by_kind = [(type(one).__name__, one) for one in objects]
    counts = Counter(kind for kind, _ in by_kind)
    return {kind: one for kind, one in by_kind if counts[kind] == 1}
