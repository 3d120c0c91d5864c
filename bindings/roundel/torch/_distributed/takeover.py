"""Under `roundel run`, replaces the back end of a script that asks for Gloo, or names none.

With `--take-over nccl` it replaces NCCL too. The script still sees the name that it asked for,
since libraries choose their calls by it.
"""

import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.distributed import Store

from roundel import _core, _session, _start
from roundel._compat.torch import HAS_PYTHON_BACKENDS, backends_by_device, rename_backend

# A ballot packs three counts of ranks into one integer: all, those that object, and those with
# GPUs.
_FIELD = 2**20
_FLAG_FOR_GPUS = "--take-over nccl hands those to Roundel, which has yet to be tried on real GPUs"


class _Verdict(NamedTuple):
    """What the members of the default group have found together."""

    is_the_job: bool = False
    has_gpus: bool = False


# That of the current default group, which belongs to the process.
_verdict = _Verdict()


def stand_in(create: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap PyTorch's maker of process groups, so that it gives those of the job our back end."""

    @functools.wraps(create)
    def create_ours(
        size: int, rank: int, ranks: list[int], asked: str, store: Store, *args: Any, **kwargs: Any
    ) -> Any:
        if not ranks:
            _decide(size, rank, asked, store)
        ours = _in_place_of(asked) if _verdict.is_the_job else None
        group, own_store = create(size, rank, ranks, ours or asked, store, *args, **kwargs)
        if ours and own_store is not None:
            rename_backend(group, asked)
        return group, own_store

    return create_ours


def _decide(size: int, rank: int, asked: str, store: Store) -> None:
    """Decide who carries a new default group and its subgroups, and say so. Roundel may start."""
    global _verdict
    _verdict = _Verdict()
    launch, names = _core.launched_as(), set(backends_by_device(asked).values())
    if launch is None or not names <= {"gloo", "nccl"}:
        return
    objection = _objection_to((rank, size), launch)
    if size == launch[1] and _core.take_over() != "none":
        _verdict = _vote(store, size, objection is not None)
    ours = _in_place_of(asked) if _verdict.is_the_job else None
    if ours:
        _start.start(None, None, torch.get_num_threads())
        _session.current.is_taken_over = True
        _core.advise_without_join()
        _core.enrol_this_thread()
        _leave_before_hard_exit()
    elif _verdict.is_the_job:
        _verdict, objection = _Verdict(), f"it is for GPU tensors. {_FLAG_FOR_GPUS}"
    if launch[0] == rank == 0 and multiprocessing.parent_process() is None:
        _say(_announcement(names, ours, objection or "its ranks are not the job's"))


@functools.cache
def _leave_before_hard_exit() -> None:
    """Scripts end with os._exit(0), which skips exit handlers. MPI would take that for a crash."""
    exit_now = os._exit

    @functools.wraps(exit_now)
    def leave_and_exit(status: int) -> NoReturn:
        if status == 0:
            _core.leave_job()
        exit_now(status)

    os._exit = leave_and_exit


def _objection_to(group: tuple[int, int], launch: tuple[int, int]) -> str | None:
    """Why this process cannot join a group, given as its rank and size, through Roundel."""
    if _core.take_over() == "none":
        return "of --take-over none"
    if group != launch or multiprocessing.parent_process() is not None:
        return "its ranks are not the job's"
    if _session.current.is_taken_over:
        return "its ranks are not the job's" if _core.is_forked_child() else None
    if _start.has_started:
        return 'the program has started Roundel itself, and has not asked for "roundel"'
    return "another process of this rank has used Roundel" if _core.is_rank_taken() else None


def _vote(store: Store, size: int, objects: bool) -> _Verdict:
    """Merge the members' findings, since all must take the same back end. It is collective."""
    ballot = 1 + objects * _FIELD + (torch.cuda.device_count() > 0) * _FIELD**2
    total = store.add("roundel/ballots", ballot)
    # A store may outlast its group, so the ballots of earlier votes are counted off.
    vote, place = divmod(total % _FIELD - 1, size)
    if place == size - 1:
        store.set(f"roundel/total/{vote}", str(total))
    total = int(store.get(f"roundel/total/{vote}"))
    return _Verdict(total // _FIELD % _FIELD == 0, total >= _FIELD**2)


def _in_place_of(asked: str) -> str | None:
    """Return the back end string to use instead of `asked`, or None to keep PyTorch's."""
    theirs, take_over = backends_by_device(asked), _core.take_over()
    takes_gpus = take_over == "nccl" or not _verdict.has_gpus
    chosen = {
        device: "roundel"
        if name in {"gloo", take_over} and (device == "cpu" or (device == "cuda" and takes_gpus))
        else name
        for device, name in theirs.items()
    }
    if not HAS_PYTHON_BACKENDS:  # a group then has one back end for all its devices
        is_whole = all(name == "roundel" for device, name in chosen.items() if _has(device))
        return "roundel" if is_whole and chosen != theirs else None
    return None if chosen == theirs else ",".join(map(":".join, chosen.items()))


def _has(device: str) -> bool:
    return device != "cuda" or _verdict.has_gpus


def _announcement(names: set[str], ours: str | None, objection: str) -> str:
    theirs = " and ".join(sorted(names))
    if ours is None:
        line = f"PyTorch's {theirs} carries the traffic of torch.distributed, because {objection}"
        is_unreported = os.environ.get("ROUNDEL_REPORT") and not _core.is_initialized()
        return line + ". So there will be nothing to report" * bool(is_unreported)
    if _verdict.has_gpus and _core.take_over() != "nccl":
        return (
            "Roundel carries the CPU tensors of torch.distributed, and PyTorch the GPU tensors, "
            f"which the watchdog and the report do not see. {_FLAG_FOR_GPUS}"
        )
    return (
        f"Roundel carries the traffic of torch.distributed, in place of {theirs} (see --take-over)"
    )


@functools.cache  # so that a program which makes its groups again hears it once
def _say(line: str) -> None:
    print(f"roundel: {line}", file=sys.stderr, flush=True)
