"""Groups of ranks that run collectives among themselves."""

import operator
from collections.abc import Iterable

from roundel import _core


class ProcessSet:
    """A group of global ranks. Register it with `init` or `add_process_set` before use."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self.ranks = sorted(operator.index(rank) for rank in ranks_or_comm)
        except TypeError:
            raise ValueError(
                f"a process set is made from whole numbers, not from {ranks_or_comm!r}"
            ) from None
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        """The number of members, or None while the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This rank's place among the members, or None while the set is not registered."""
        if self.process_set_id is None:
            return None
        rank = _core.placement().rank
        if rank not in self.ranks:
            raise ValueError(f"rank {rank} is not in {self}")
        return self.ranks.index(rank)

    def included(self) -> bool:
        """Whether this rank is a member."""
        return _core.placement().rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])

_registered: dict[int, ProcessSet] = {}


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set. Every rank calls this, members or not, in the same order."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    _register(process_set, _core.add_process_set(process_set.ranks))
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Drop a set; every rank calls this. Returns False for the global or an unregistered set."""
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"pass the ProcessSet that add_process_set() returned, not {process_set!r}")
    set_id = process_set.process_set_id
    if not set_id:
        return False
    _core.remove_process_set(set_id)
    _registered.pop(set_id).process_set_id = None
    return True


def id_of(process_set: ProcessSet) -> int:
    try:
        set_id = process_set.process_set_id
    except AttributeError:
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}") from None
    if set_id is None:
        _core.placement()  # before init(), that is the thing to say
        raise TypeError(f"{process_set} is not registered; pass it to add_process_set() first")
    return set_id


def register_world() -> None:
    global_process_set.ranks = list(range(_core.placement().size))
    _register(global_process_set, 0)


def ensure_registered(process_set: ProcessSet) -> None:
    if all(known is not process_set for known in _registered.values()):
        add_process_set(process_set)


def forget_all() -> None:
    while _registered:
        _registered.popitem()[1].process_set_id = None


def _register(process_set: ProcessSet, set_id: int) -> None:
    process_set.process_set_id = set_id
    _registered[set_id] = process_set
