"""The functions that init_process_group() and new_group() call for the back end "roundel"."""

import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

from torch import distributed
from torch.distributed import Store

from roundel import _basics, _core, _session
from roundel._compat.torch import HAS_PYTHON_BACKENDS
from roundel.torch._distributed.backend import RoundelBackend, RoundelProcessGroup
from roundel.torch._distributed.libraries import serve_builtin_hooks
from roundel.torch._distributed.store import share_store
from roundel.torch._gpu import init


def handle_rendezvous(url: str, **_options: Any) -> Iterator[tuple[Store, int, int]]:
    """Handle init_method="roundel://". The URL has the rank and size that the program passed."""
    given = dict(parse_qsl(urlparse(url).query))
    _join_job()
    rank, size = _basics.rank(), _basics.size()
    # Like env://, read WORLD_SIZE, but not in a launched job, where it may be a stale value.
    from_environment = os.environ.get("WORLD_SIZE", "") if size == 1 else ""
    _check_rank_and_size(
        int(given.get("rank", rank)), int(given.get("world_size", from_environment or size))
    )
    yield share_store(), rank, size


def make_backend(request: Any, _options: object) -> RoundelBackend | RoundelProcessGroup:
    """Create the back end of a process group. PyTorch calls this only on the group's members."""
    _join_job()
    serve_builtin_hooks()
    session, ranks = _session.current, list(request.global_ranks_in_group)
    # A later default group is kept apart from the first, which may have left a call in flight.
    is_global_set = not ranks and not session.has_had_default_group
    if not ranks:
        _check_rank_and_size(request.group_rank, request.group_size)
        ranks, session.has_had_default_group = list(range(_basics.size())), True
    set_id = 0 if is_global_set else _core.add_process_group(ranks, request.timeout.total_seconds())
    if HAS_PYTHON_BACKENDS:
        return RoundelBackend(ranks, set_id, request.timeout)
    return RoundelProcessGroup(ranks, set_id, request.timeout, request.group_id)


def ensure_default_group() -> None:
    """Create the default process group, for libraries that ask torch.distributed for the ranks."""
    if not distributed.is_initialized():
        _session.current.has_had_default_group = False  # join() needs the global process set
        distributed.init_process_group("roundel", "roundel://")
        _session.current.has_had_default_group = False


def _join_job() -> None:
    if _session.current.is_taken_over:  # such a script chooses its own GPU
        return
    is_new = not _core.is_initialized()
    init()
    if is_new:
        _core.advise_without_join()


def launch_command(ranks: int) -> str:
    return shlex.join(["roundel", "run", "-np", str(ranks), *sys.orig_argv])


def _check_rank_and_size(rank: int, size: int) -> None:
    if size != _basics.size():
        job = (
            "no launcher started this one"
            if _basics.size() == 1
            else f"the job has {_basics.size()}"
        )
        raise ValueError(
            f"the world size is given as {size} processes, but {job}. Roundel takes the rank and "
            "the world size from the launcher, so leave out rank= and world_size=, and start the "
            f"job with:\n {launch_command(size)}"
        )
    if rank != _basics.rank():
        raise ValueError(
            f"the rank is given as {rank}, but the launcher started this process as rank "
            f"{_basics.rank()}. Leave rank= out of init_process_group()"
        )
