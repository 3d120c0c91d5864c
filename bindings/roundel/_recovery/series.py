"""Numbered files in a folder, each of which is written atomically."""

import contextlib
import functools
import io
import os
import re
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO


class _Output(io.BufferedWriter):
    """A file that holds back its first OSError, which torch.save() would disguise, or abort on."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            if self.error is None:
                super().write(data)
        except OSError as error:
            self.error = error
        return memoryview(data).nbytes

    def flush(self) -> None:
        try:
            super().flush()
        except OSError as error:
            self.error = self.error or error


@dataclass(frozen=True)
class Series:
    """The files `stem-000001.suffix` and so on in one folder. Only one process may write them."""

    folder: Path
    stem: str
    suffix: str

    def path(self, number: int) -> Path:
        return self.folder / f"{self.stem}-{number:06}{self.suffix}"

    def numbers(self) -> list[int]:
        """The numbers of the files that exist, newest first."""
        try:
            names = os.listdir(self.folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        pattern = re.compile(rf"{self.stem}-([0-9]{{6}}|[1-9][0-9]{{6,}}){re.escape(self.suffix)}")
        matches = filter(None, map(pattern.fullmatch, names))
        return sorted((int(match[1]) for match in matches), reverse=True)

    def write(self, number: int, fill: Callable[[BinaryIO], None], mode: int) -> None:
        for abandoned in self.folder.glob(f".{self.stem}-{'[0-9a-f]' * 8}.partial"):
            abandoned.unlink(missing_ok=True)
        write_atomically(self.path(number), self.stem, fill, mode)


def write_atomically(
    path: Path, stem: str, fill: Callable[[BinaryIO], None], mode: int = 0o666
) -> None:
    """Write `.stem-*.partial` beside `path`, and rename it once it is on the disk."""
    partial = path.with_name(f".{stem[:100]}-{secrets.token_hex(4)}.partial")
    try:
        with _Output(io.FileIO(partial, "x", opener=functools.partial(os.open, mode=mode))) as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, partial)  # so that a private file stays so
            try:
                fill(file)
                file.flush()
            finally:
                if file.error is not None:
                    raise file.error
            os.fsync(file.fileno())
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
    # So that a new file's name is on the disk before an older file goes.
    with contextlib.suppress(OSError):  # not every file system can
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
