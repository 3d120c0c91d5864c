"""Reads mpi4py's communicators. It never imports mpi4py, since that would start MPI."""

import sys
from typing import Any


def is_communicator(candidate: object) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(candidate, mpi.Comm)


def handle_of(communicator: Any) -> int:
    if not communicator:
        raise ValueError("comm is MPI.COMM_NULL; call init() only on the communicator's members")
    if communicator.Is_inter():
        raise ValueError("comm is an intercommunicator; pass the result of its Merge()")
    return int(communicator.py2f())


def job_ranks_of(communicator: Any, job: Any) -> list[int] | None:
    """The ranks in the job of a communicator's members, or None if one of them is outside it.

    `job` is what init() was given: a communicator, or a list of world ranks that may be empty.
    COMM_NULL has no members.
    """
    if not communicator:
        return []
    mpi = sys.modules["mpi4py.MPI"]
    group = communicator.Get_group()
    whole = (job if is_communicator(job) else mpi.COMM_WORLD).Get_group()
    ranks = mpi.Group.Translate_ranks(group, list(range(group.Get_size())), whole)
    group.Free()
    whole.Free()
    if isinstance(job, list) and job:
        in_job = {world_rank: rank for rank, world_rank in enumerate(job)}
        ranks = [in_job.get(rank, mpi.UNDEFINED) for rank in ranks]
    return None if mpi.UNDEFINED in ranks else sorted(ranks)
