"""Writes and reads the files of checkpoints and elastic commits, on behalf of all ranks."""

import collections
import contextlib
import errno
import platform
import sys
import warnings
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from roundel import _core, _session
from roundel._objects import allgather_object, blocks_of
from roundel._process_sets import global_process_set, id_of
from roundel._recovery import privacy, records, trials
from roundel._recovery.lease import Leases
from roundel._recovery.series import Series
from roundel._recovery.together import Result, on_rank

_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError


@dataclass(frozen=True)
class Kind:
    """What an archive holds."""

    name: str  # in messages, and of the collectives
    is_own: Callable[[zipfile.ZipFile], bool]  # whether Roundel wrote this file
    is_private: bool  # whether it must be kept from other users


@dataclass
class Contents:
    """What a file holds, as the rank that reads it has it."""

    shared: bytes
    blocks: list[bytes]  # one for each rank that saved
    sources: records.Sources


@dataclass
class Found:
    """A file that is open, as each rank has it."""

    path: Path
    size: int  # of the job that saved it
    shared: bytes
    # The first is this rank's, or rank 0's if it is new. In a job that has shrunk, those of the
    # ranks that are gone are dealt out after it.
    blocks: list[bytes]
    deliver: Callable[[records.Sinks], None]  # collective


class Archive:
    """A series of saved states, each written or read by one rank. Every method is collective.

    The files are zip archives, whose checksums show damage.
    """

    def __init__(self, series: Series, keep: int | None, kind: Kind) -> None:
        self._named = series
        self._series = replace(series, folder=trials.own_folder(series.folder))
        self._keep, self._kind, self._name = keep, kind, kind.name
        self._newest = 0  # the highest number that any host is known to have
        self._has_looked = False
        self._damaged: set[Path] = set()
        self._refusal: OSError | None = None  # of the last write, for another job's sake

    def reserve(self) -> None:
        """Make the folder and keep other jobs out of it from now on, as `write()` would."""
        on_rank(0, lambda: self._with_cause(self._series.folder, self._hold), self._name)

    def reserve_if_free(self) -> None:
        """The same for a job that may only want to read, and until this archive is dropped."""
        if _core.placement().rank != 0:
            return
        try:
            if self._hold():
                leases = _session.current.part(Leases)
                weakref.finalize(self, leases.release_if_unused, self._series.folder)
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

        def write_and_prune() -> Path:
            self._hold()
            _session.current.part(Leases).note_use(self._series.folder)
            number = max([self._newest, *self._series.numbers()]) + 1
            self._series.write(number, fill_file, 0o600 if self._kind.is_private else 0o666)
            self._newest = number
            if self._keep is not None:
                for path in self._own_files()[self._keep :]:
                    path.unlink(missing_ok=True)
            return self._series.path(number)

        def on_first() -> Path:
            try:
                return self._with_cause(self._series.path(self._newest + 1), write_and_prune)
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
        if self._refusal is not None:  # so the files are that job's
            raise self._refusal
        faults: list[str] = []
        for path, reader in self._candidates():
            with contextlib.ExitStack() as open_files:
                opened = self._open(path, reader, load, open_files)
                if isinstance(opened, str):
                    faults.append(opened)
                    self._damaged.add(path)
                    continue
                if _core.placement().rank == 0:
                    if faults:
                        warnings.warn(
                            f"{'; '.join(faults)}. Using {path} instead", RuntimeWarning, 4
                        )
                    if path.parent != self._series.folder:
                        print(
                            "roundel: this run has saved nothing yet, so it is starting from "
                            f"another run's {path}",
                            file=sys.stderr,
                        )
                yield opened
                return
        if faults:
            raise OSError(
                f"{'; '.join(faults)}. There is no undamaged file to resume from. To start from "
                "the beginning, move the damaged files out of that folder"
            )
        yield None

    def _hold(self) -> bool:
        """Return whether this process has not held the folder until now."""
        series, leases = self._series, _session.current.part(Leases)
        for folder in self._named.folder, series.folder:
            folder.mkdir(0o700 if self._kind.is_private else 0o777, parents=True, exist_ok=True)
            if self._kind.is_private:
                privacy.check_folder(folder)
        is_new = leases.take(series.folder)
        if not is_new or not self._has_looked:
            return is_new
        known = {series.path(number) for number in series.numbers() if number <= self._newest}
        if newer := [path for path in self._own_files() if path not in known]:
            leases.release(series.folder)
            raise OSError(
                errno.EBUSY,
                f"another job has saved {newer[0].name} there since this one started; give each "
                "job a folder of its own",
            )
        return True

    def _with_cause(self, path: Path, action: Callable[[], Result]) -> Result:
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

    def _own_files(self) -> list[Path]:
        """Those that Roundel is sure to have written and has not found damaged, newest first."""

        def is_own(path: Path) -> bool:
            with contextlib.suppress(*_ZIP_ERRORS), _open_whole(path) as archive:
                return path not in self._damaged and self._kind.is_own(archive)
            return False

        return list(filter(is_own, map(self._series.path, self._series.numbers())))

    def _candidates(self) -> list[tuple[Path, int]]:
        """The files to go on from, newest first, each with the lowest rank that sees it.

        A job with none of its own takes those in the folder that it named. Failing that, one that
        is not a trial itself takes those of the only trial that has saved there.
        """
        holders = self._find_holders()
        own, named = self._series.folder, self._named.folder
        self._newest = max([self._newest, *holders.get(own, ())])
        self._has_looked = True
        folders = [one for one in (own, named) if one in holders][:1] or list(holders)
        if len(folders) > 1 or (own != named and folders and folders[0] not in (own, named)):
            if _core.placement().rank == 0:
                print(
                    f"roundel: starting from the beginning, because {named} has only files that "
                    "the trials of other sweeps have saved. To resume one of those trials, give "
                    f"the program its folder, such as {folders[0]}",
                    file=sys.stderr,
                )
            return []
        return [
            (replace(self._series, folder=folder).path(number), reader)
            for folder in folders
            for number, reader in sorted(holders[folder].items(), reverse=True)
        ]

    def _find_holders(self) -> dict[Path, dict[int, int]]:
        """For each folder that has files, and each number there, the lowest rank that sees it."""
        listing: dict[Path, list[int]] | OSError = {}
        try:
            listing = self._list() if _core.placement().local_rank == 0 else {}
        except OSError as error:
            listing = error if _core.placement().rank == 0 else {}
        holders: dict[Path, dict[int, int]] = {}
        for rank, seen in enumerate(allgather_object(listing, self._name)):
            if isinstance(seen, OSError):
                raise seen
            for subfolder, numbers in (seen or {}).items():
                folder = self._named.folder / subfolder
                holders[folder] = dict.fromkeys(numbers, rank) | holders.get(folder, {})
        return holders

    def _list(self) -> dict[Path, list[int]]:
        """By subfolder, since the hosts may have other names for the folder itself."""
        named = self._named.folder
        folders = self._series.folder, named, *trials.of_other_sweeps(named)
        listed = {folder: replace(self._series, folder=folder).numbers() for folder in folders}
        return {one.relative_to(named): numbers for one, numbers in listed.items() if numbers}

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
                archive = open_files.enter_context(_open_whole(file))
                if archive.testzip() is not None:
                    return f"{path} is damaged (a checksum is wrong)"
            except _ZIP_ERRORS:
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
        splits, set_id = list(map(len, blocks)), id_of(global_process_set)
        work = _core.alltoall(b"".join(blocks), splits, self._name, set_id)
        work.wait()
        return list(map(bytes, blocks_of(work)))


def _open_whole(file: Path | BinaryIO) -> zipfile.ZipFile:
    """Of a file that is cut short, ZipFile would gladly open an archive that is stored within."""
    archive = zipfile.ZipFile(file)
    if all(member.header_offset for member in archive.infolist()):
        archive.close()
        raise zipfile.BadZipFile
    return archive
