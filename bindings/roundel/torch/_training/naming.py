"""An optimizer's name, from those of its parameters."""

from roundel._naming import Names
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet
from roundel.torch._state import NamedTensors
from roundel.torch._training.watch import watch_of


def name_for(names: Names, named: NamedTensors, process_set: ProcessSet, given: str = "") -> str:
    """The same on every rank, whatever else each has wrapped, and in whatever order.

    Optimizers with equal parameter names are told apart by the order of these calls, so make it at
    first use, or pass the name that the others have `given` it. Optimizers over the very same
    parameters share a name.
    """
    known = watch_of(named[0][1]).sync_names
    identity = names.session, *(id(param) for _, param in named)
    if given:
        known[identity] = given
    elif identity not in known:
        known[identity] = names.next_optimizer(_stem_of(names, named, process_set))
    return known[identity]


def catch_up(names: Names, named: NamedTensors, process_set: ProcessSet) -> None:
    """Collective. The next such name is then the same, though some rank has had a twin alone."""
    stem = _stem_of(names, named, process_set)
    counts = allgather_object(names.optimizers[stem], "DistributedOptimizer.twins", process_set)
    names.optimizers[stem] = max(count or 0 for count in counts)


def _stem_of(names: Names, named: NamedTensors, process_set: ProcessSet) -> str:
    return names.stem_of(process_set.ranks, [label for label, _ in named])


def reserve(names: Names, name: str) -> None:
    """For a rank that did not see the others give that name."""
    stem, number = name.rsplit(".", 1)
    names.optimizers[stem] = max(names.optimizers[stem], int(number))
