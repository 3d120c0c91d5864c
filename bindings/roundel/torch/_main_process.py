"""Work that one rank does for all: printing, saving, and going first."""

import builtins
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from roundel import _basics, _core
from roundel._objects import allgather_object
from roundel._recovery.series import write_atomically
from roundel._recovery.together import on_rank
from roundel.torch._gpu import init
from roundel.torch._recovery.dtensors import is_dtensor, whole_of
from roundel.torch._recovery.outlines import has, mapped


def print(*values: object, **options: Any) -> None:
    """Python's `print()`, on rank 0 alone."""
    if _rank() == 0:
        builtins.print(*values, **options)


def save(obj: object, path: str | os.PathLike[str], **options: Any) -> None:
    """`torch.save()` of rank 0's object. Every rank calls it, and it returns once that is on disk.

    The file is whole or as it was before, whenever the job is killed. A failure raises everywhere.
    DTensors in dicts, lists and tuples are gathered first, so all ranks must pass those.
    """

    def gathered(tensor: torch.Tensor) -> torch.Tensor | None:
        whole = whole_of(tensor.detach()).cpu() if is_dtensor(tensor) else tensor
        return whole if is_first else None

    def write() -> None:
        target = Path(path).expanduser().resolve()  # so that a link stays one
        if target.exists() and not target.is_file():  # which the rename would replace
            raise ValueError(f"{path} is a folder, a pipe or a device; name a file")
        try:
            write_atomically(target, target.name, lambda file: torch.save(obj, file, **options))
        except OSError as error:
            raise OSError(error.errno, f"rank 0 cannot write {path}: {error.strerror}") from None

    is_first = _rank() == 0
    if has(obj, is_dtensor):
        obj = mapped(obj, lambda _, tensor: gathered(tensor))
    on_rank(0, write, "save")


@contextlib.contextmanager
def main_process_first(*, local: bool = False) -> Iterator[None]:
    """Rank 0 runs the block, and then the others do, as to find a download in its cache.

    Every rank calls it. With `local`, the first rank of each host goes first. If the block fails
    there, the others raise CollectiveError.
    """
    is_first = _rank() == 0 or (local and _basics.local_rank() == 0)
    if not is_first:
        _wait_for_first()
        yield
        return
    try:
        yield
    except BaseException as error:
        allgather_object(f"{type(error).__name__}: {error}", "main_process_first")
        raise
    _wait_for_first()


def _rank() -> int:
    """These calls may come before prepare(), which would have started the job."""
    if not _basics.is_initialized():
        init()
    return _basics.rank()


def _wait_for_first() -> None:
    for rank, failure in enumerate(allgather_object("", "main_process_first")):
        if failure:
            raise _core.CollectiveError(f"rank {rank} failed in main_process_first(): {failure}")
