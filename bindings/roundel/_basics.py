"""What every framework's module exports besides its collectives."""

import atexit
import os
from typing import Final

from roundel import _build, _core, _process_sets, _session, _start
from roundel._build import *  # noqa: F403
from roundel._core import CollectiveError, HorovodInternalError
from roundel._handles import poll, synchronize
from roundel._join import join
from roundel._objects import allgather_object, broadcast_object
from roundel._process_sets import ProcessSet, global_process_set, remove_process_set
from roundel._start import add_process_set

__all__ = [
    "Adasum",
    "Average",
    "CollectiveError",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "global_process_set",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "remove_process_set",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]
__all__ += _build.__all__

Average: Final = 0
Sum: Final = 1
Adasum: Final = 2
Min: Final = 3
Max: Final = 4
Product: Final = 5


def init(comm: _start.Comm = None, process_sets: _start.ProcessSets = None) -> None:
    """Start Roundel; every rank calls this. With no launcher, the job is this one process.

    Args:
        comm: Which of the launched processes form the job, if not all: a list of their ranks, in
            the new order, or an mpi4py communicator.
        process_sets: Sets to register, the same on every rank.
    """
    _start.start(comm, process_sets)


@atexit.register
def shutdown() -> None:
    """Stop Roundel, which also happens at exit. Peers' operations that need this rank fail."""
    try:
        _core.shutdown()
    finally:
        _session.end()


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


def is_homogeneous() -> bool:
    """Whether every host has the same number of ranks."""
    return _core.placement().is_homogeneous


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once every rank of the process set has called it."""
    _core.barrier(_process_sets.id_of(process_set)).wait()


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record every rank's operations in a Chrome trace, which rank 0 writes.

    Args:
        file_path: The trace, which is overwritten. If it is being recorded, that just continues.
        mark_cycles: Whether to mark each round of negotiation.
    """
    _core.start_timeline(os.fsencode(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """On rank 0, return once the trace has every rank's events and is closed."""
    _core.stop_timeline()
