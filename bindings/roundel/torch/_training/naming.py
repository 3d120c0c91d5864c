"""The name under which an optimizer's rounds meet those of the other ranks."""

import hashlib
from collections import Counter

from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet
from roundel.torch._state import NamedTensors
from roundel.torch._training.watch import watch_of

_twins: Counter[str] = Counter()  # how many optimizers have had each stem
rounds: Counter[str] = Counter()  # that this rank has taken part in, by name


def name_for(named: NamedTensors, process_set: ProcessSet, given: str = "") -> str:
    """The same on every rank, whatever else each has wrapped, and in whatever order.

    Optimizers with equal parameter names are told apart by the order of these calls, so make it at
    first use, or pass the name that the others have `given` it. Optimizers over the very same
    parameters share a name.
    """
    known = watch_of(named[0][1]).round_names
    identity = tuple(id(param) for _, param in named)
    if given:
        known[identity] = given
    elif identity not in known:
        stem = _stem_of(named, process_set)
        _twins[stem] += 1
        known[identity] = f"{stem}.{_twins[stem]}"
    return known[identity]


def catch_up(named: NamedTensors, process_set: ProcessSet) -> None:
    """Collective. The next such name is then the same, though some rank has had a twin alone."""
    stem = _stem_of(named, process_set)
    counts = allgather_object(_twins[stem], "DistributedOptimizer.twins", process_set)
    _twins[stem] = max(count or 0 for count in counts)


def _stem_of(named: NamedTensors, process_set: ProcessSet) -> str:
    return f"DistributedOptimizer.{digest((process_set.ranks, [label for label, _ in named]))}"


def reserve(name: str) -> None:
    """For a rank that did not see the others give that name."""
    stem, number = name.rsplit(".", 1)
    _twins[stem] = max(_twins[stem], int(number))


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
