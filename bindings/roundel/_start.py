"""init(), and the registration of process sets, on which all ranks must agree."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

from roundel import (
    _callers,  # noqa: F401 - _core calls it
    _communicators,
    _core,
    _exit,
    _report,
    _session,
)
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, global_process_set, register, registered

Ranks = list[int]
Comm = Iterable[int] | Any | None
ProcessSets = Iterable[ProcessSet] | str | None

has_started = False  # whether this process has ever called init(), which mpi_enabled() reports


def start(comm: Comm, process_sets: ProcessSets, threads: int = 0) -> None:
    """The part of init() that all frameworks share. `threads` is how many this rank computes on."""
    global has_started
    wanted, session = _listed(process_sets), _session.current
    is_new = not _core.is_initialized()
    if session.is_taken_over and comm is not None:
        raise ValueError(
            "init(comm=...) cannot make a smaller job now: init_process_group() has already "
            "started Roundel on every rank. Call init(comm=...) before init_process_group(), or "
            "pass --take-over none to `roundel run`"
        )
    if is_new:
        if _communicators.is_communicator(comm):
            _core.init(threads, communicator=_communicators.handle_of(comm))
            session.comm = global_process_set.mpi_comm = comm
        else:
            world_ranks = _world_ranks(comm)
            _core.init(threads, world_ranks=world_ranks)
            session.comm, global_process_set.mpi_comm = world_ranks, None
        global_process_set.ranks = list(range(_core.placement().size))
        session.is_started = has_started = True
        _report.begin()
        if _core.placement().size > 1 or "_ROUNDEL_SUPERVISOR" in os.environ:
            _exit.watch()
    # A later call may come from one rank alone, so it involves the others only if it has to.
    is_local = not is_new and all(
        one.mpi_comm is None and _id_for(one.ranks) is not None for one in wanted
    )
    _register_all(wanted, is_local, may_exist=True)
    if is_new:
        _core.retire_this_thread()  # the program itself has submitted nothing yet


def add_process_set(process_set: ProcessSet | Iterable[int] | Any) -> ProcessSet:
    """Register a process set, so that its members can run collectives among themselves.

    Every rank must call this, including those outside the set, and in the same order.

    Args:
        process_set: A `ProcessSet`, a list of global ranks, or an mpi4py communicator.

    Returns:
        The registered set, to pass to collectives as `process_set=`.

    Raises:
        ValueError: The ranks ask for different sets, or the set is registered already.
    """
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    _register_all([process_set], is_local=False, may_exist=False)
    return process_set


def _listed(process_sets: ProcessSets) -> list[ProcessSet]:
    if isinstance(process_sets, str) and process_sets.lower() == "dynamic":
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"  # they always are, but programs may look
        return []
    if process_sets is None:
        return []
    listed = list(process_sets) if isinstance(process_sets, Iterable) else [None]
    sets = [one for one in listed if isinstance(one, ProcessSet)]
    if len(sets) != len(listed):
        raise ValueError(f"process_sets must be a list of ProcessSet objects, not {process_sets!r}")
    return sets


def _world_ranks(comm: Comm) -> Ranks:
    try:
        return [] if comm is None else [operator.index(rank) for rank in comm]
    except TypeError:
        raise ValueError(
            f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}"
        ) from None


def _register_all(wanted: Sequence[ProcessSet], is_local: bool, may_exist: bool) -> None:
    """Register the sets, starting with those made from communicators.

    A communicator that came from a split registers a set for each part of that split.
    """
    split = [one for one in wanted if one.mpi_comm is not None]
    plain = [one for one in wanted if one.mpi_comm is None]
    parts = [_communicators.job_ranks_of(one.mpi_comm, _session.current.comm) for one in split]
    lists = [one.ranks or [] for one in plain]
    all_parts = [] if is_local else _compare_with_others(parts, lists)
    # Each group of ranks, with this rank's object for it.
    groups = [
        (ranks, one if ranks == own else ProcessSet(ranks))
        for one, own, its_parts in zip(split, parts, all_parts, strict=True)
        for ranks in its_parts
    ] + list(zip(lists, plain, strict=True))

    seen, repeated = [global_process_set.ranks], []
    for ranks, process_set in groups:
        if may_exist and ranks in seen:
            repeated.append(ranks)
            continue
        seen.append(ranks)
        set_id = _id_for(ranks) if may_exist else None
        register(process_set, set_id or _core.add_process_set(ranks), ranks)
    if repeated:
        raise ValueError(
            f"process_sets has {repeated[0]} twice. The set of all ranks counts too, since it is "
            "always registered. Remove the repeats and call init() again; the other sets have "
            "been registered"
        )


def _compare_with_others(parts: list[Ranks | None], lists: list[Ranks]) -> list[list[Ranks]]:
    """Raise unless all ranks ask for the same sets, and agree on the session's number.

    Returns the parts of each communicator, ordered by their lowest ranks.
    """
    names = _session.current.names
    gathered = allgather_object((names.session, (parts, lists)), "process sets")
    # Ranks that have formed smaller jobs may have called init() different numbers of times.
    names.session = max(one[0] for one in gathered if one is not None)
    reports = [one and one[1] for one in gathered]
    for rank, report in enumerate(reports):
        if report is None:
            raise _core.CollectiveError(
                f"cannot add a process set, because rank {rank} has called join(). Every rank "
                "must take part, so add the set before or after join()"
            )
        if len(report[0]) != len(reports[0][0]) or report[1] != reports[0][1]:
            raise ValueError(
                f"the ranks ask for different process sets: rank 0 for {_words_for(*reports[0])}, "
                f"and rank {rank} for {_words_for(*report)}. Every rank must list them all"
            )
        if None in report[0]:
            raise ValueError(
                f"rank {rank} has a communicator with members outside the job. A process set can "
                "hold only ranks that are in the comm= of init()"
            )
    by_communicator = zip(*(report[0] for report in reports), strict=True)
    return [sorted(map(list, {tuple(part) for part in one if part})) for one in by_communicator]


def _words_for(parts: list[Ranks], lists: list[Ranks]) -> str:
    return f"{lists} and {len(parts)} made from communicators" if parts else str(lists)


def _id_for(ranks: Ranks | None) -> int | None:
    return next((one.process_set_id for one in registered() if one.ranks == ranks), None)
