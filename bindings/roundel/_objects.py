"""Collectives on anything that cloudpickle can take."""

import itertools
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle

from roundel import _core
from roundel._process_sets import ProcessSet, global_process_set, id_of, members_of


@dataclass
class _Unpicklable:
    """What a rank sends if it cannot pickle its object, so that the waiting ranks raise too."""

    rank: int
    reason: str


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send a Python object from one rank to all the others.

    ```python
    config = hvd.broadcast_object(load_config() if hvd.rank() == 0 else None)
    ```

    Args:
        obj: Anything that cloudpickle can serialize. It is ignored except on the root, so the other
            ranks may pass `None`.
        root_rank: The rank that sends. It is a global rank, even with a process set.
        name: Matches this call with the other ranks' calls of the same name, in any order. Unnamed
            calls are matched in the order in which they are made.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        The root's object. The root gets the original, and the other ranks get copies.
    """
    members = members_of(process_set)
    if root_rank not in members:
        raise ValueError(f"root_rank is {root_rank!r}, but must be one of the ranks {members}")
    is_root = _core.placement().rank == root_rank
    name = name or "broadcast_object"
    blocks = _exchange(obj, name, process_set) if is_root else gather_bytes(b"", name, process_set)
    senders = [rank for rank, block in zip(members, blocks, strict=True) if block]
    if senders != [root_rank]:
        raise _core.CollectiveError(
            f"broadcast_object() expected the object of rank {root_rank}, but the ranks that sent "
            f"one are {senders}. Every rank must pass the same root_rank, and the root must not "
            "be waiting in join()"
        )
    return obj if is_root else _load(blocks[members.index(root_rank)])


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Collect a Python object from every rank, and give all ranks the list.

    ```python
    hosts = hvd.allgather_object(socket.gethostname())
    ```

    Args:
        obj: Anything that cloudpickle can serialize.
        name: Matches this call with the other ranks' calls of the same name, in any order. Unnamed
            calls are matched in the order in which they are made.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        A copy of each rank's object, in rank order. A rank that is in `join()` gives `None`.
    """
    blocks = _exchange(obj, name or "allgather_object", process_set)
    return [_load(block) if block else None for block in blocks]


def gather_bytes(data: bytes, name: str, process_set: ProcessSet) -> list[memoryview]:
    """Return each rank's bytes. If only one has any, this is a broadcast that needs no length."""
    work = _core.allgather(data, name, id_of(process_set))
    work.wait()
    return blocks_of(work)


def blocks_of(work: _core.Work) -> list[memoryview]:
    """The result of a finished allgather or alltoall of bytes, by sender."""
    whole = work.host_result()
    ends = itertools.accumulate(work.rows_from(), initial=0)
    return [whole[begin:end] for begin, end in itertools.pairwise(ends)]


def _exchange(obj: Any, name: str, process_set: ProcessSet) -> list[memoryview]:
    try:
        data = cloudpickle.dumps(obj)
    except Exception as error:
        failure = _Unpicklable(_core.placement().rank, f"{type(error).__name__}: {error}")
        gather_bytes(pickle.dumps(failure), name, process_set)
        raise
    return gather_bytes(data, name, process_set)


def _load(block: memoryview) -> Any:
    obj = pickle.loads(block)
    if isinstance(obj, _Unpicklable):
        raise _core.CollectiveError(f"rank {obj.rank} cannot pickle its object: {obj.reason}")
    return obj
