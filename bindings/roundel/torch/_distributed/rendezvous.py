"""The functions that init_process_group() and new_group() call for the back end "roundel"."""

import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

from torch import distributed
from torch.distributed import Store

from roundel import _basics, _core
from roundel._process_sets import ProcessSet
from roundel.torch._distributed.process_group import RoundelProcessGroup
from roundel.torch._distributed.store import share_store
from roundel.torch._gpu import init


def handle_rendezvous(url: str, **_options: Any) -> Iterator[tuple[Store, int, int]]:
    """Handle init_method="roundel://". The URL has the rank and size that the program passed."""
    given = dict(parse_qsl(urlparse(url).query))
    init()
    rank, size = _basics.rank(), _basics.size()
    # Like env://, read WORLD_SIZE, but not in a launched job, where it may be a stale value.
    from_environment = os.environ.get("WORLD_SIZE", "") if size == 1 else ""
    _check_rank_and_size(
        int(given.get("rank", rank)), int(given.get("world_size", from_environment or size))
    )
    yield share_store(), rank, size


def make_process_group(request: Any, _options: object) -> RoundelProcessGroup:
    """Create a process group. PyTorch calls this only on the ranks that are in it."""
    init()
    ranks = list(request.global_ranks_in_group)
    if not ranks:
        _check_rank_and_size(request.group_rank, request.group_size)
        ranks, set_id = list(range(_basics.size())), 0
    else:
        set_id = _core.add_process_group(ranks, request.timeout.total_seconds())
    process_set = ProcessSet(ranks)
    process_set.process_set_id = set_id
    return RoundelProcessGroup(process_set, ranks, request.group_id)


def ensure_default_group() -> None:
    """Create the default process group, for libraries that ask torch.distributed for the ranks."""
    if not distributed.is_initialized():
        distributed.init_process_group("roundel", "roundel://")


def launch_command(ranks: int) -> str:
    return shlex.join(["roundel", "run", "-np", str(ranks), *sys.orig_argv])


def _check_rank_and_size(rank: int, size: int) -> None:
    if size != _basics.size():
        job = "no launcher started this one" if _basics.size() == 1 else f"{_basics.size()} run"
        raise ValueError(
            f"the world size is given as {size} processes, but {job}. Roundel takes the rank and "
            f"the size from the launcher, so leave them out, and start the job with:\n"
            f"  {launch_command(size)}"
        )
    if rank != _basics.rank():
        raise ValueError(
            f"the rank is given as {rank}, but the launcher started this process as rank "
            f"{_basics.rank()}; leave it out"
        )
