"""The files that commit() writes. Their format is in docs/recovery.md."""

import io
import itertools
import os
import pickle
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle

from roundel import _core
from roundel._objects import gather_bytes
from roundel._process_sets import global_process_set
from roundel._recovery.archive import Archive
from roundel._recovery.series import Series

FORMAT_VERSION = 1

_NAME = "elastic commit"
_PROTOCOL = 4
# Numbers the states' files. A restarted script makes its states in the same order, and may call
# shutdown() between two of them, so the count lasts as long as the process.
_states = itertools.count(1)


@dataclass
class Commit:
    """The contents of a commit, as one rank needs them."""

    shared: dict[str, Any]
    own: dict[str, Any]  # this rank's part, or rank 0's if the job had fewer ranks then
    size: int


class Commits:
    """The commits of one state within one `@run` function. Every method is collective."""

    def __init__(self, folder: str) -> None:
        series = Series(Path(folder).absolute(), f"state{next(_states)}", ".zip")
        self._archive = Archive(series, 2, _NAME)

    @staticmethod
    def open() -> "Commits | None":
        folder = os.environ.get("ROUNDEL_STATE_DIR")
        return Commits(folder) if folder else None

    def write(self, describe_shared: Callable[[], dict[str, Any]], own: dict[str, Any]) -> None:
        def fill(file: BinaryIO, blocks: list[bytes]) -> None:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("format_version", str(FORMAT_VERSION))
                with archive.open("shared", "w", force_zip64=True) as part:
                    _Pickler(part).dump(describe_shared())
                archive.writestr("per_rank", pickle.dumps(blocks, _PROTOCOL))

        block = io.BytesIO()
        _Pickler(block).dump(own)
        self._archive.write(block.getvalue(), fill)

    def read(self) -> Commit | None:
        found = self._archive.read(_read_parts)
        if found is None:
            return None
        shared, blocks = found.contents or (b"", [])
        own, size = self._archive.scatter(blocks, found.reader)
        shared = gather_bytes(shared, _NAME, global_process_set)[found.reader]
        if _core.placement().rank == 0:
            print(f"roundel: resuming from {found.path}", file=sys.stderr)
        return Commit(_load(shared), _load(own), size)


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


def _read_parts(path: Path) -> tuple[bytes, list[bytes]]:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        version = archive.read("format_version").decode() if "format_version" in names else "none"
        if version != str(FORMAT_VERSION):
            raise ValueError(
                f"{path} has format version {version}, and this Roundel reads {FORMAT_VERSION}; "
                "upgrade it, or name another --state-dir"
            )
        return archive.read("shared"), pickle.loads(archive.read("per_rank"))
