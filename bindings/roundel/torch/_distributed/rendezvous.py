"""What init_process_group() and new_group() call."""

import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

from torch import distributed
from torch._C._distributed_c10d import Store

from roundel import _basics, _core
from roundel._process_sets import ProcessSet
from roundel.torch._distributed.group import Group
from roundel.torch._distributed.store import share_store
from roundel.torch._gpu import init


def meet(url: str, **_options: Any) -> Iterator[tuple[Store, int, int]]:
    """For init_method="roundel://". PyTorch adds to the URL what the program has claimed."""
    claims = dict(parse_qsl(urlparse(url).query))
    init()
    rank, size = _basics.rank(), _basics.size()
    # As with env://. In a launched job it may be left over from something else.
    unspoken = os.environ.get("WORLD_SIZE", "") if size == 1 else ""
    _check_claims(int(claims.get("rank", rank)), int(claims.get("world_size", unspoken or size)))
    yield share_store(), rank, size


def make_group(request: Any, _options: object) -> Group:
    """Only the members call it."""
    init()
    ranks = list(request.global_ranks_in_group)
    if not ranks:
        _check_claims(request.group_rank, request.group_size)
        ranks, set_id = list(range(_basics.size())), 0
    else:
        set_id = _core.add_group(ranks, request.timeout.total_seconds())
    members = ProcessSet(ranks)
    members.process_set_id = set_id
    return Group(members, ranks, request.group_id)


def ensure_default_group() -> None:
    """For libraries that ask torch.distributed whether there are other ranks."""
    if not distributed.is_initialized():
        distributed.init_process_group("roundel", "roundel://")


def launch_command(ranks: int) -> str:
    return shlex.join(["roundel", "run", "-np", str(ranks), *sys.orig_argv])


def _check_claims(rank: int, size: int) -> None:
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
