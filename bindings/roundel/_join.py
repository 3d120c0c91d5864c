"""join(), for ranks that run out of data before others."""

from roundel import _core
from roundel._process_sets import ProcessSet, global_process_set, id_of, members_of, registered


def join(device: int = -1, process_set: ProcessSet = global_process_set) -> int:
    """Wait for the other ranks to run out of data too, without blocking their collectives.

    A rank calls this after its last batch. Until all ranks have called it, this rank takes part in
    their collectives with no data: it adds zeros to a sum, and no rows to an allgather. `Average`
    still divides by the number of all ranks.

    ```python
    for batch in loader:  # the ranks may have different numbers of batches
        train_on(batch)
    hvd.join()
    ```

    Args:
        device: Ignored. It is accepted for compatibility with Horovod.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        The rank that joined last.
    """
    return join_within(process_set)[0][1]


def sets_within(process_set: ProcessSet) -> list[ProcessSet]:
    """The set itself, and then this rank's other sets that lie within it, in order of id."""
    members, rank = set(members_of(process_set)), _core.placement().rank
    return [process_set] + [
        one for one in registered() if rank in members_of(one) and set(members_of(one)) < members
    ]


def join_within(process_set: ProcessSet) -> list[tuple[ProcessSet, int]]:
    """Join each of `sets_within(process_set)`, and return each with the last rank to join it."""
    sets = sets_within(process_set)
    works = [_core.join(id_of(one)) for one in sets]
    for work in works:
        work.wait()
    return [(one, work.last_to_join()) for one, work in zip(sets, works, strict=True)]
