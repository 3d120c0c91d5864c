"""join(), for ranks that run out of data before others."""

from roundel import _core
from roundel._process_sets import ProcessSet, global_process_set, id_of, members_of, registered


def join(device: int = -1, process_set: ProcessSet = global_process_set) -> int:
    """Stand in for the other ranks' collectives, with zeros or no rows, until all have joined.

    Returns the rank that joined last. `device` is accepted and not needed.
    """
    return join_within(process_set)[0][1]


def sets_within(process_set: ProcessSet) -> list[ProcessSet]:
    """The set, and then by id this rank's other sets that lie within it."""
    members, rank = set(members_of(process_set)), _core.placement().rank
    return [process_set] + [
        one for one in registered() if rank in members_of(one) and set(members_of(one)) < members
    ]


def join_within(process_set: ProcessSet) -> list[tuple[ProcessSet, int]]:
    """Join them all, and return each with the rank that was last in it."""
    sets = sets_within(process_set)
    pendings = [_core.join(id_of(one)) for one in sets]
    for pending in pendings:
        pending.wait()
    return [(one, pending.last_to_join()) for one, pending in zip(sets, pendings, strict=True)]
