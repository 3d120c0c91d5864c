"""Writes and reads the files of checkpoints and elastic commits, on behalf of all ranks."""

import collections
import contextlib
import errno
import platform
import sys
import warnings
import weakref
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from roundel import _core, _session
from roundel._objects import blocks_of
from roundel._process_sets import global_process_set, id_of
from roundel._recovery import privacy, records
from roundel._recovery.folder import ZIP_ERRORS, Folder, open_whole
from roundel._recovery.folder import Kind as Kind
from roundel._recovery.lease import Leases
from roundel._recovery.series import Series
from roundel._recovery.together import Result, on_rank


@dataclass
class Contents:
    """What a file holds, on the one rank that reads it."""

    shared: bytes
    blocks: list[bytes]  # one for each rank that saved
    sources: records.Sources


@dataclass
class Found:
    """An open file, as every rank sees it."""

    path: Path
    size: int  # of the job that saved it
    shared: bytes
    # Per-rank data. The first block is this rank's, or rank 0's if this rank is new to the job. If
    # the job has shrunk, the blocks of the ranks that are gone follow, dealt out round-robin.
    blocks: list[bytes]
    deliver: Callable[[records.Sinks], None]  # fills the sinks with tensor data; collective


class Archive:
    """A series of saved states, each written or read by one rank. Every method is collective.

    The files are zip archives, whose checksums show damage.
    """

    def __init__(self, series: Series, keep: int | None, kind: Kind) -> None:
        self._folder = Folder(series, keep, kind)
        self._kind, self._name = kind, kind.name
        self._refusal: OSError | None = None  # if the last write found another job in the folder

    def reserve(self) -> None:
        """Make the folder and keep other jobs out of it from now on, as `write()` would."""
        on_rank(0, lambda: _explained(self._folder.path, self._folder.hold), self._name)

    def reserve_if_free(self) -> None:
        """Reserve the folder if it is free, until this archive is dropped. It is for readers."""
        if _core.placement().rank != 0:
            return
        try:
            if self._folder.hold():
                leases = _session.current.part(Leases)
                weakref.finalize(self, leases.release_if_unused, self._folder.path)
        except OSError as error:
            if error.errno == errno.EBUSY:
                warnings.warn(f"this job cannot save: {error.strerror}", RuntimeWarning, 3)

    def write(
        self,
        own: bytes,
        sources: records.Sources,
        fill: Callable[[zipfile.ZipFile, list[bytes]], None],
    ) -> Path:
        """Write a new file and return its path. Rank 0 calls `fill` with every rank's `own`."""
        blocks = self._exchange([own] + [b""] * (_core.placement().size - 1))
        stream = records.gather(sources, self._name)

        def fill_file(file: BinaryIO) -> None:
            with zipfile.ZipFile(file, "w") as archive:
                fill(archive, blocks)
                records.write(archive, stream)

        def on_first() -> Path:
            try:
                return _explained(self._folder.next_path(), lambda: self._folder.add(fill_file))
            finally:
                collections.deque(stream, 0)  # the others send to the end, whatever has happened

        if _core.placement().rank != 0:
            collections.deque(stream, 0)
        self._refusal = None
        try:
            return on_rank(0, on_first, self._name)
        except OSError as error:
            self._refusal = error if error.errno == errno.EBUSY else None
            raise

    @contextlib.contextmanager
    def read(self, load: Callable[[Path, zipfile.ZipFile], Contents]) -> Iterator[Found | None]:
        """Open the newest undamaged file on any host, since rank 0 may have moved to another."""
        if self._refusal is not None:  # the files there are another job's
            raise self._refusal
        faults: list[str] = []
        for path, reader in self._folder.candidates():
            with contextlib.ExitStack() as open_files:
                opened = self._open(path, reader, load, open_files)
                if isinstance(opened, str):
                    faults.append(opened)
                    self._folder.note_damaged(path)
                    continue
                if _core.placement().rank == 0:
                    if faults:
                        warnings.warn(
                            f"{'; '.join(faults)}. Using {path} instead", RuntimeWarning, 4
                        )
                    if path.parent != self._folder.path:
                        # `roundel sweep` looks for this line in a trial's output.
                        print(f"roundel: starting from another run's {path}", file=sys.stderr)
                yield opened
                return
        if faults:
            raise OSError(
                f"{'; '.join(faults)}. There is no undamaged file to resume from. To start from "
                "the beginning, move the damaged files out of that folder"
            )
        yield None

    def _open(
        self,
        path: Path,
        reader: int,
        load: Callable[[Path, zipfile.ZipFile], Contents],
        open_files: contextlib.ExitStack,
    ) -> Found | str:
        """Return the file, or what is wrong with it."""
        contents = Contents(b"", [], {})

        def verify_and_load() -> tuple[bytes, int] | str:
            nonlocal contents
            file = open_files.enter_context(path.open("rb"))  # a PermissionError is not damage
            if self._kind.is_private:
                privacy.check_folder(path.parent)
                privacy.check_file(path, file.fileno())
            try:
                archive = open_files.enter_context(open_whole(file))
                if archive.testzip() is not None:
                    return f"{path} is damaged (a checksum is wrong)"
            except ZIP_ERRORS:
                return f"{path} is damaged (it is cut short or overwritten)"
            contents = load(path, archive)
            return contents.shared, len(contents.blocks)

        answer = on_rank(reader, verify_and_load, self._name)
        if isinstance(answer, str):
            return answer
        shared, count = answer
        size, blocks = _core.placement().size, []
        for first in range(0, count, size):
            dealt = contents.blocks[first : first + size]
            filler = contents.blocks[0] if dealt and not first else b""
            blocks.append(self._exchange(dealt + [filler] * (size - len(dealt)))[reader])
        return Found(
            path,
            count,
            shared,
            list(filter(None, blocks)),
            lambda sinks: records.broadcast(contents.sources, reader, sinks, self._name),
        )

    def _exchange(self, blocks: list[bytes]) -> list[bytes]:
        """Send `blocks[r]` to each rank r, and return the block that each rank has sent here."""
        splits, set_id = list(map(len, blocks)), id_of(global_process_set)
        work = _core.alltoall(b"".join(blocks), splits, self._name, set_id)
        work.wait()
        return list(map(bytes, blocks_of(work)))


def _explained(path: Path, action: Callable[[], Result]) -> Result:
    """Run `action`, and add the host and the path to any OSError, which all ranks will raise."""
    try:
        return action()
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(
            error.errno,
            f"rank 0 on {platform.node()} cannot write {path}: {error.strerror}. The files "
            "that were saved earlier are intact",
        ) from None
