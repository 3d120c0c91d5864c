"""An archive's folder: who may write there, which files are kept, and which to resume from."""

import contextlib
import errno
import sys
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from roundel import _core, _session
from roundel._objects import allgather_object
from roundel._recovery import privacy, trials
from roundel._recovery.lease import Leases
from roundel._recovery.series import Series

# What reading a damaged zip file can raise.
ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError


@dataclass(frozen=True)
class Kind:
    """Tells checkpoints and elastic commits apart."""

    name: str  # in messages, and of the collectives
    is_own: Callable[[zipfile.ZipFile], bool]  # whether Roundel wrote this file
    is_private: bool  # whether it must be kept from other users


class Folder:
    """The numbered files of one archive. Only rank 0 writes, and `candidates()` is collective."""

    def __init__(self, series: Series, keep: int | None, kind: Kind) -> None:
        self._named = series  # in the folder that the program has named
        # Where this job writes. For a trial of a sweep, that is a subfolder.
        self._series = replace(series, folder=trials.own_folder(series.folder))
        self.path = self._series.folder
        self._keep, self._kind = keep, kind
        self._newest = 0  # the highest number that any host is known to have
        self._has_looked = False  # whether candidates() has been called
        self._damaged: set[Path] = set()

    def next_path(self) -> Path:
        return self._series.path(self._newest + 1)

    def add(self, fill: Callable[[BinaryIO], None]) -> Path:
        """Write the next file, delete all but the newest `keep`, and return the new one's path."""
        self.hold()
        _session.current.part(Leases).note_use(self.path)
        number = max([self._newest, *self._series.numbers()]) + 1
        self._series.write(number, fill, 0o600 if self._kind.is_private else 0o666)
        self._newest = number
        if self._keep is not None:
            for path in self._own_files()[self._keep :]:
                path.unlink(missing_ok=True)
        return self._series.path(number)

    def note_damaged(self, path: Path) -> None:
        """Keep this file from being deleted, or counted among the newest `keep`."""
        self._damaged.add(path)

    def hold(self) -> bool:
        """Create the folder and take its lease. Return whether the lease is newly taken.

        Raises OSError if another job holds it, or has saved there since `candidates()`.
        """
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

    def _own_files(self) -> list[Path]:
        """The files that Roundel has written and not found damaged, newest first."""

        def is_own(path: Path) -> bool:
            with contextlib.suppress(*ZIP_ERRORS), open_whole(path) as archive:
                return path not in self._damaged and self._kind.is_own(archive)
            return False

        return list(filter(is_own, map(self._series.path, self._series.numbers())))

    def candidates(self) -> list[tuple[Path, int]]:
        """The files to resume from, newest first, each with the lowest rank that sees it.

        A trial that has saved nothing takes the files in the folder that the program named. A job
        that is not a trial, and finds no file there, takes those of a trial if only one has saved.
        """
        holders = self._find_holders()
        own, named = self.path, self._named.folder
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
        for rank, seen in enumerate(allgather_object(listing, self._kind.name)):
            if isinstance(seen, OSError):
                raise seen
            for subfolder, numbers in (seen or {}).items():
                folder = self._named.folder / subfolder
                holders[folder] = dict.fromkeys(numbers, rank) | holders.get(folder, {})
        return holders

    def _list(self) -> dict[Path, list[int]]:
        """This host's file numbers by relative subfolder, since hosts may mount it elsewhere."""
        named = self._named.folder
        folders = self.path, named, *trials.of_other_sweeps(named)
        listed = {folder: replace(self._series, folder=folder).numbers() for folder in folders}
        return {one.relative_to(named): numbers for one, numbers in listed.items() if numbers}


def open_whole(file: Path | BinaryIO) -> zipfile.ZipFile:
    """Open a zip file, and raise BadZipFile if it has been cut short.

    ZipFile alone could mistake a zip file that is stored inside it for the whole.
    """
    archive = zipfile.ZipFile(file)
    if all(member.header_offset for member in archive.infolist()):
        archive.close()
        raise zipfile.BadZipFile
    return archive
