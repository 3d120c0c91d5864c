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
    """Print on rank 0 only. It calls `init()` if that has not been done.

    Args:
        *values: What to print, as for Python's `print()`.
        **options: Keyword arguments of Python's `print()`, such as `end` and `flush`.
    """
    if _rank() == 0:
        builtins.print(*values, **options)


def save(obj: object, path: str | os.PathLike[str], **options: Any) -> None:
    """Save rank 0's object with `torch.save()`, and return once the file is on disk.

    Every rank must call it. The file is written under a temporary name and then renamed, so a job
    that is killed never leaves half a file. If the write fails, every rank raises. To save and
    resume a whole run, use `Checkpoint`.

    ```python
    hvd.save(model.state_dict(), "model.pt")
    ```

    Args:
        obj: What to save. DTensors in dicts, lists and tuples are gathered first, so every rank
            must pass its own shards of those.
        path: The file to write, on rank 0's host.
        **options: Keyword arguments for `torch.save()`.

    Raises:
        OSError: Rank 0 cannot write the file.
        ValueError: `path` is a folder, a pipe or a device.
    """

    def gathered(tensor: torch.Tensor) -> torch.Tensor | None:
        whole = whole_of(tensor.detach()).cpu() if is_dtensor(tensor) else tensor
        return whole if is_first else None

    def write() -> None:
        target = Path(path).expanduser().resolve()  # so that a link stays one
        if target.exists() and not target.is_file():  # which the rename would replace
            raise ValueError(f"{path} is a folder, a pipe or a device. Pass the path of a file")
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
    """Run a `with` block on rank 0 first, and then on the other ranks.

    Use it for work that fills a cache, such as a download. Every rank must enter the block.

    ```python
    with hvd.main_process_first():
        dataset = torchvision.datasets.MNIST("data", download=True)
    ```

    Args:
        local: Let the first rank of each host go first. Use this if the hosts do not share a file
            system.

    Raises:
        CollectiveError: The block raised an exception on a rank that went first.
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
    """Return the rank, starting Roundel if needed, since these calls may precede prepare()."""
    if not _basics.is_initialized():
        init()
    return _basics.rank()


def _wait_for_first() -> None:
    for rank, failure in enumerate(allgather_object("", "main_process_first")):
        if failure:
            raise _core.CollectiveError(f"rank {rank} failed in main_process_first(): {failure}")
