"""Writes and reads the files of checkpoints and elastic commits, on behalf of all ranks."""

import pickle
import platform
import warnings
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from roundel import _core
from roundel._objects import allgather_object, blocks_of, broadcast_object
from roundel._process_sets import global_process_set, id_of
from roundel._recovery.series import Series

Result = TypeVar("Result")


class DamageError(Exception):
    """The file is no longer what was written."""


@dataclass
class Found:
    """A file that has been read, and the rank that read it."""

    path: Path
    reader: int
    contents: Any  # None on the other ranks


class Archive:
    """A series of saved states, each written or read by one rank. Every method is collective.

    The files are zip archives, whose checksums show damage. `name` names the collectives.
    """

    def __init__(self, series: Series, keep: int | None, name: str) -> None:
        self._series, self._keep, self._name = series, keep, name
        self._newest = 0  # the highest number that any host is known to have
        self._damaged: set[int] = set()

    def write(self, own: bytes, fill: Callable[[BinaryIO, list[bytes]], None]) -> Path:
        """Write a new file and return its path. Rank 0 calls `fill` with every rank's `own`."""
        blocks = self._gather(own)

        def write_and_prune() -> Path:
            self._newest = max([self._newest, *self._series.numbers()]) + 1
            path = self._series.path(self._newest)
            try:
                self._series.write(self._newest, lambda file: fill(file, blocks))
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"rank 0 on {platform.node()} cannot write {path}: {error.strerror or error}. "
                    "The earlier files are whole",
                ) from None
            undamaged = [one for one in self._series.numbers() if one not in self._damaged]
            for number in undamaged[self._keep :] if self._keep else ():
                self._series.remove(number)
            return path

        return on_rank(0, write_and_prune, self._name)

    def read(self, load: Callable[[Path], Any]) -> Found | None:
        """Load the newest undamaged file on any host, since rank 0 may have moved to another."""
        holders = self._find_holders()
        self._newest = max([self._newest, *holders])
        faults: list[str] = []
        contents: list[Any] = []

        def try_to_load(path: Path) -> str:
            try:
                _verify(path)
            except DamageError as damage:
                return f"{path} is damaged ({damage})"
            contents.append(load(path))
            return ""

        for number, reader in sorted(holders.items(), reverse=True):
            path = self._series.path(number)
            if fault := on_rank(reader, lambda: try_to_load(path), self._name):  # noqa: B023
                faults.append(fault)
                self._damaged.add(number)
                continue
            if faults and _core.placement().rank == 0:
                warnings.warn(f"{'; '.join(faults)}. Using {path}", RuntimeWarning, stacklevel=3)
            return Found(path, reader, contents.pop() if contents else None)
        if faults:
            raise OSError(f"{'; '.join(faults)}. No other is left; move them away to start afresh")
        return None

    def scatter(self, blocks: list[bytes], reader: int) -> tuple[bytes, int]:
        """Return this rank's block of those that `reader` has, and how many blocks there are.

        A rank beyond the last block gets the first.
        """
        size = _core.placement().size
        count: int = broadcast_object(len(blocks), reader, self._name)
        by_rank = [blocks[rank if rank < count else 0] if blocks else b"" for rank in range(size)]
        return b"".join(self._exchange(by_rank)), count

    def _find_holders(self) -> dict[int, int]:
        """For each number, the lowest rank that sees its file."""
        listing: list[int] | OSError = []
        try:
            listing = self._series.numbers() if _core.placement().local_rank == 0 else []
        except OSError as error:
            listing = error if _core.placement().rank == 0 else []
        holders: dict[int, int] = {}
        for rank, numbers in enumerate(allgather_object(listing, self._name)):
            if isinstance(numbers, OSError):
                raise numbers
            holders = dict.fromkeys(numbers or (), rank) | holders
        return holders

    def _gather(self, block: bytes) -> list[bytes]:
        return self._exchange([block] + [b""] * (_core.placement().size - 1))

    def _exchange(self, blocks: list[bytes]) -> list[bytes]:
        splits, set_id = list(map(len, blocks)), id_of(global_process_set)
        work = _core.alltoall(b"".join(blocks), splits, self._name, set_id)
        work.wait()
        if absent := work.absent_ranks():
            raise _core.CollectiveError(
                f"{self._name} takes every rank, and rank {absent[0]} has called join(); with "
                "uneven batches, make the call after join()"
            )
        return list(map(bytes, blocks_of(work)))


def on_rank(rank: int, action: Callable[[], Result], name: str) -> Result:
    """Run `action` on one rank, and give all ranks its result or its exception."""
    result, error = None, None
    if _core.placement().rank == rank:
        try:
            result = action()
        except Exception as raised:
            error = raised
    result, copy = broadcast_object((result, _portable(error)), rank, name)
    if copy is not None:
        raise error or copy
    return cast(Result, result)


def _portable(error: Exception | None) -> Exception | None:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _verify(path: Path) -> None:
    with path.open("rb") as file:  # a PermissionError does not mean damage
        try:
            with zipfile.ZipFile(file) as archive:
                bad_part = archive.testzip()
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError):
            raise DamageError("it is cut short or overwritten") from None
    if bad_part is not None:
        raise DamageError("a checksum is wrong")
