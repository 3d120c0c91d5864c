"""Groups of ranks that run collectives among themselves."""

import operator
from collections.abc import Iterable
from typing import Any

from roundel import _core, _session
from roundel._communicators import is_communicator


class ProcessSet:
    """A subset of the ranks that runs collectives among themselves.

    Register it with `add_process_set()` or `init()`, and then pass it to collectives as
    `process_set=`. Process sets may overlap, and may be used at the same time.

    ```python
    pair = hvd.add_process_set([0, 2])  # on every rank
    if pair.included():
        total = hvd.allreduce(x, op=hvd.Sum, process_set=pair)
    ```

    Args:
        ranks_or_comm: The global ranks of the members, or an mpi4py communicator.

    Attributes:
        ranks: The global ranks of the members, in ascending order. For a set that was made from a
            communicator, it is `None` until the set is registered.
        process_set_id: The set's number, or `None` while it is not registered.
        mpi_comm: The communicator that the set was made from, or `None`.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        if is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(operator.index(rank) for rank in ranks_or_comm)
        except TypeError:
            raise ValueError(
                "a process set is made from whole numbers or an mpi4py communicator, not from "
                f"{ranks_or_comm!r}"
            ) from None

    def size(self) -> int | None:
        """Return the number of ranks in the set, or `None` if the set is not registered."""
        return None if self.process_set_id is None else len(members_of(self))

    def rank(self) -> int | None:
        """Return this rank's index within the set, or `None` if the set is not registered.

        Raises:
            ValueError: This rank is not a member.
        """
        return None if self.process_set_id is None else group_rank_in(self)

    def included(self) -> bool | None:
        """Return whether this rank is a member, or `None` if the members are not known yet."""
        return None if self.ranks is None else _core.placement().rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


# Programs import this object, so it lasts as long as the process. Each init() sets its ranks.
global_process_set = ProcessSet([])
"""The process set of all ranks, which every collective uses by default."""
global_process_set.process_set_id = 0


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a process set. Every rank must call this, including those outside the set.

    Args:
        process_set: A set that `add_process_set()` or `init()` has registered.

    Returns:
        Whether the set was removed. It is `False` for the global set, and for a set that is not
            registered.
    """
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"pass the ProcessSet that add_process_set() returned, not {process_set!r}")
    set_id = process_set.process_set_id
    if not set_id:
        return False
    _core.remove_process_set(set_id)
    for one in _session.current.process_sets.pop(set_id, ()):
        one.process_set_id = None
    return True


def id_of(process_set: ProcessSet) -> int:
    try:
        set_id = process_set.process_set_id
    except AttributeError:
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}") from None
    if set_id is None:
        _core.placement()  # before init(), this raises the more useful error
        raise TypeError(f"{process_set} is not registered; pass it to add_process_set() first")
    return set_id


def members_of(process_set: ProcessSet) -> list[int]:
    _core.placement()  # raises before init()
    id_of(process_set)  # raises if the set is not registered
    assert process_set.ranks is not None
    return process_set.ranks


def group_rank_in(process_set: ProcessSet) -> int:
    rank, members = _core.placement().rank, members_of(process_set)
    if rank not in members:
        raise ValueError(f"rank {rank} is not in {process_set}")
    return members.index(rank)


def registered() -> list[ProcessSet]:
    """One object for each set, by id."""
    by_id = _session.current.process_sets
    return [global_process_set, *(by_id[set_id][0] for set_id in sorted(by_id))]


def register(process_set: ProcessSet, set_id: int, ranks: list[int]) -> None:
    process_set.process_set_id, process_set.ranks = set_id, ranks
    objects = _session.current.process_sets.setdefault(set_id, [])
    if process_set not in objects:
        objects.append(process_set)
