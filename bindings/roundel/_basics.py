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
"""The reduction that divides the sum of the ranks' values by the number of ranks."""
Sum: Final = 1
"""The reduction that adds the ranks' values."""
Adasum: Final = 2
"""Adaptive summation, which adds orthogonal tensors and averages parallel ones. Allreduce only."""
Min: Final = 3
"""The reduction that takes the elementwise minimum over the ranks."""
Max: Final = 4
"""The reduction that takes the elementwise maximum over the ranks."""
Product: Final = 5
"""The reduction that multiplies the ranks' values."""


def init(comm: _start.Comm = None, process_sets: _start.ProcessSets = None) -> None:
    """Start Roundel in this process, and connect it to the other ranks.

    Every rank calls this before it uses anything else. A script that was started without a launcher
    is a job of one rank. It is safe to call this again, also after `shutdown()`.

    ```python
    hvd.init()
    print(f"this is rank {hvd.rank()} of {hvd.size()}")
    ```

    Args:
        comm: Makes a job of only some of the launched processes: a list of their ranks, in the new
            order, or an mpi4py communicator. Only those processes call `init()`.
        process_sets: `ProcessSet` objects to register. Every rank must pass the same list.

    Raises:
        ValueError: A `ROUNDEL_*` setting is invalid, or differs between ranks.
    """
    _start.start(comm, process_sets)


@atexit.register
def shutdown() -> None:
    """Stop Roundel in this process.

    This also runs at exit, so most programs never call it. On the other ranks, collectives that
    need this rank then raise `CollectiveError`.
    """
    try:
        _core.shutdown()
    finally:
        _session.end()


def is_initialized() -> bool:
    """Return whether Roundel is running: `init()` has been called, and `shutdown()` not since."""
    return _core.is_initialized()


def rank() -> int:
    """Return this process's number in the job, from 0 to `size() - 1`."""
    return _core.placement().rank


def size() -> int:
    """Return the number of ranks (processes) in the job."""
    return _core.placement().size


def local_rank() -> int:
    """Return this rank's number among the ranks on its host, from 0 to `local_size() - 1`."""
    return _core.placement().local_rank


def local_size() -> int:
    """Return the number of ranks on this host."""
    return _core.placement().local_size


def cross_rank() -> int:
    """Return this rank's number among the ranks that have the same local rank.

    If all hosts have the same number of ranks, this is the number of the host.
    """
    return _core.placement().cross_rank


def cross_size() -> int:
    """Return the number of ranks that have the same local rank as this one.

    If all hosts have the same number of ranks, this is the number of hosts.
    """
    return _core.placement().cross_size


def is_homogeneous() -> bool:
    """Return whether every host has the same number of ranks."""
    return _core.placement().is_homogeneous


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank has called `barrier()`.

    Args:
        process_set: The ranks that take part. The default is all ranks.
    """
    _core.barrier(_process_sets.id_of(process_set)).wait()


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Start to record every rank's operations in a Chrome trace, which Perfetto can open.

    Rank 0 writes the file, and its call starts the recording for all ranks.

    ```python
    hvd.start_timeline("trace.json")
    train_for_a_few_steps()
    hvd.stop_timeline()
    ```

    Args:
        file_path: The file to write. It is overwritten, unless it is being recorded already.
        mark_cycles: Whether to mark each round of negotiation in the trace.
    """
    _core.start_timeline(os.fsencode(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """Stop recording the timeline. On rank 0, the file is complete when this returns."""
    _core.stop_timeline()
