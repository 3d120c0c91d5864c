"""What every framework's module exports besides its collectives."""

import atexit
from collections.abc import Iterable
from typing import Final

from roundel import _core, _handles, _process_sets
from roundel._core import CollectiveError
from roundel._handles import poll, synchronize
from roundel._process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)

__all__ = [
    "Average",
    "CollectiveError",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "barrier",
    "cross_rank",
    "cross_size",
    "global_process_set",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "remove_process_set",
    "shutdown",
    "size",
    "synchronize",
]

Average: Final = 0
Sum: Final = 1
Min: Final = 3
Max: Final = 4
Product: Final = 5

HorovodInternalError = CollectiveError


def init(*, process_sets: Iterable[ProcessSet] | None = None) -> None:
    """Join the job; every rank calls this. With no launcher, the job is this one process."""
    _core.init()
    _process_sets.register_world()
    for process_set in process_sets or ():
        if not isinstance(process_set, ProcessSet):
            raise ValueError(f"process_sets must hold ProcessSet objects, not {process_set!r}")
        _process_sets.ensure_registered(process_set)


@atexit.register
def shutdown() -> None:
    """Leave the job; runs by itself at exit. Other ranks' operations that need this one fail."""
    try:
        _core.shutdown()
    finally:
        _handles.forget_all()
        _process_sets.forget_all()


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not since."""
    return _core.is_initialized()


def rank() -> int:
    """This process's number in the job, from 0."""
    return _core.placement().rank


def size() -> int:
    """The number of ranks in the job."""
    return _core.placement().size


def local_rank() -> int:
    """This rank's number among the ranks on its host."""
    return _core.placement().local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return _core.placement().local_size


def cross_rank() -> int:
    """This rank's number among the ranks that have its local rank."""
    return _core.placement().cross_rank


def cross_size() -> int:
    """The number of ranks that have this local rank."""
    return _core.placement().cross_size


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once every member has called it."""
    _core.barrier(_process_sets.id_of(process_set)).wait()
