"""Runs a step that can fail on some ranks, so that all of them raise and none is left waiting."""

import pickle
from collections.abc import Callable
from typing import TypeVar, cast

from roundel import _core
from roundel._objects import allgather_object, broadcast_object

Result = TypeVar("Result")


def on_rank(rank: int, action: Callable[[], Result], name: str) -> Result:
    """Run `action` on one rank, and give all ranks its result or its exception."""
    result, error = _attempt(action) if _core.placement().rank == rank else (None, None)
    result, copy = broadcast_object((result, _portable(error)), rank, name)
    if copy is not None:
        raise error or copy
    return cast(Result, result)


def on_all_ranks(action: Callable[[], Result], name: str) -> Result:
    """Run `action` on every rank, and return its own result unless some rank has an exception."""
    result, error = _attempt(action)
    for rank, outcome in enumerate(allgather_object([_portable(error)], name)):
        if outcome is None:
            raise _core.CollectiveError(
                f"{name} needs every rank, but rank {rank} is waiting in join(). If the ranks "
                "have different numbers of batches, make this call after join()"
            )
        if outcome[0] is not None:
            raise error or outcome[0]
    return cast(Result, result)


def _attempt(action: Callable[[], Result]) -> tuple[Result | None, Exception | None]:
    try:
        return action(), None
    except Exception as error:
        return None, error


def _portable(error: Exception | None) -> Exception | None:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
