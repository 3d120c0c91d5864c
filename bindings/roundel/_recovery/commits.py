"""The files that commit() writes. Their format is in docs/recovery.md."""

import contextlib
import io
import itertools
import os
import pickle
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from roundel import _core
from roundel._recovery import records
from roundel._recovery.archive import Archive, Contents, Found, Kind
from roundel._recovery.series import Series
from roundel._recovery.together import on_all_ranks

FORMAT_VERSION = 2
NAME = "elastic commit"
ATTRIBUTES = "save()"  # the entry for what a State's own save() has assigned to

_PROTOCOL = 4
# Numbers the states' files. A restarted script makes its states in the same order, and may call
# shutdown() between two of them, so the count lasts as long as the process.
_states = itertools.count(1)


@dataclass
class Commit:
    """A commit that is open, as one rank has it."""

    found: Found
    entries: dict[str, Any]  # rank 0's
    blocks: list[dict[str, Any]]  # as in Found


class Commits:
    """The commits of one state within one `@run` function. Every method is collective."""

    def __init__(self, folder: str) -> None:
        series = Series(Path(folder).absolute(), f"state{next(_states)}", ".zip")
        self._archive = Archive(series, 2, Kind(NAME, _is_commit, is_private=True))
        self._archive.reserve()

    @staticmethod
    def open() -> "Commits | None":
        folder = os.environ.get("ROUNDEL_STATE_DIR")
        return Commits(folder) if folder else None

    def write(self, entries: dict[str, Any], own: dict[str, Any], sources: records.Sources) -> None:
        def fill(archive: zipfile.ZipFile, blocks: list[bytes]) -> None:
            archive.writestr("format_version", str(FORMAT_VERSION))
            with archive.open("shared", "w", force_zip64=True) as part:
                _Pickler(part).dump(entries)
            archive.writestr("per_rank", pickle.dumps(blocks, _PROTOCOL))

        block = io.BytesIO()
        _Pickler(block).dump(own)
        self._archive.write(block.getvalue(), sources, fill)

    @contextlib.contextmanager
    def read(self) -> Iterator[Commit | None]:
        with self._archive.read(_read_parts) as found:
            if found is not None and _core.placement().rank == 0:
                print(f"roundel: resuming from {found.path}", file=sys.stderr)
            yield None if found is None else on_all_ranks(lambda: _commit_of(found), NAME)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles GPU tensors from the host, so that they load onto the reader's GPU."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, _PROTOCOL)

    def persistent_id(self, value: Any) -> Any:
        is_tensor = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
        return value.detach().cpu() if is_tensor and value.is_cuda else None


class _Unpickler(pickle.Unpickler):
    """Puts the GPU tensors that _Pickler wrote onto the current GPU, if there is one."""

    def persistent_load(self, pid: Any) -> Any:
        return pid.cuda() if sys.modules["torch"].cuda.is_available() else pid


def _load(data: bytes | memoryview) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def _commit_of(found: Found) -> Commit:
    entries, blocks = _load(found.shared), list(map(_load, found.blocks))
    if "changes" not in blocks[0]:  # format 1 has them in three groups
        values, handlers = entries.get("values", {}), entries.get("handlers", {})
        entries = {ATTRIBUTES: entries["attributes"], **values, **handlers}
    return Commit(found, entries, blocks)


def _is_commit(archive: zipfile.ZipFile) -> bool:
    return {"format_version", "shared", "per_rank"} <= set(archive.namelist())


def _read_parts(path: Path, archive: zipfile.ZipFile) -> Contents:
    version = archive.read("format_version").decode() if _is_commit(archive) else "none"
    if version not in ("1", str(FORMAT_VERSION)):
        raise ValueError(
            f"{path} has format version {version}, but this Roundel reads only versions up to "
            f"{FORMAT_VERSION}. Upgrade Roundel, or pass another --state-dir to start from the "
            "beginning"
        )
    blocks = pickle.loads(archive.read("per_rank"))
    return Contents(archive.read("shared"), blocks, records.sources_in(archive))
