"""Derives the name of an optimizer's collectives from the names of its parameters."""

from roundel._naming import Names
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet
from roundel.torch._state import NamedTensors
from roundel.torch._training.watch import watch_of


def name_for(names: Names, named: NamedTensors, process_set: ProcessSet, given: str = "") -> str:
    """Return a name that is the same on every rank, whatever other optimizers each has wrapped.

    Optimizers with equal parameter names are numbered in the order of these calls. So call it at
    the optimizer's first use, or pass as `given` the name that the other ranks use. Optimizers over
    the same parameter objects share a name.
    """
    known = watch_of(named[0][1]).sync_names
    identity = names.session, *(id(param) for _, param in named)
    if given:
        known[identity] = given
    elif identity not in known:
        known[identity] = names.next_optimizer(_stem_of(names, named, process_set))
    return known[identity]


def catch_up(names: Names, named: NamedTensors, process_set: ProcessSet) -> None:
    """Agree on the next number for optimizers with these parameter names. It is collective.

    The counts differ if one rank has used such an optimizer alone.
    """
    stem = _stem_of(names, named, process_set)
    counts = allgather_object(names.optimizers[stem], "DistributedOptimizer.twins", process_set)
    names.optimizers[stem] = max(count or 0 for count in counts)


def _stem_of(names: Names, named: NamedTensors, process_set: ProcessSet) -> str:
    return names.stem_of(process_set.ranks, [label for label, _ in named])


def reserve(names: Names, name: str) -> None:
    """Mark a name as used, on a rank that was in join() when the others assigned it."""
    stem, number = name.rsplit(".", 1)
    names.optimizers[stem] = max(names.optimizers[stem], int(number))
