"""The file of a checkpoint, whose format is in docs/recovery.md.

`torch.save()` wants every tensor in memory at once, which a sharded job has no room for. So this
writes the same format from an outline, and the records follow as they arrive.
"""

import functools
import io
import pickle
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from roundel._compat.torch import parts_of_storage, rebuilder_of
from roundel._recovery import records
from roundel._recovery.archive import Contents, Kind
from roundel.torch._recovery.dtensors import is_dtensor
from roundel.torch._recovery.outlines import Form, Keys, Packer, is_form, mapped

FORMAT_VERSION = 2
RESERVED = "format_version", "per_rank"

_OUTLINE = "archive/outline"


def write(archive: zipfile.ZipFile, entries: dict[str, Any], blocks: list[bytes]) -> None:
    """Write all but the records."""
    outline = {
        "format_version": FORMAT_VERSION,
        **entries,
        "per_rank": [*map(pickle.loads, blocks)],
    }
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(mapped(outline, lambda _, one: _Tensor(Form(*one)) if is_form(one) else one))
    archive.writestr("archive/data.pkl", pickled.getbuffer())
    archive.writestr("archive/byteorder", sys.byteorder)
    archive.writestr("archive/version", "3\n")
    saved = io.BytesIO()
    torch.save(outline, saved)
    archive.writestr(_OUTLINE, saved.getbuffer())
    for record, storage in pickler.storages.items():
        with records.open_aligned(archive, f"{records.FOLDER}{record}") as member:
            member.write(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data)


def read(path: Path, archive: zipfile.ZipFile) -> Contents:
    """It runs none of the file's code, so what it passes on is safe to unpickle."""
    has_outline = _OUTLINE in archive.namelist()
    if has_outline:
        contents = torch.load(io.BytesIO(archive.read(_OUTLINE)), "cpu", weights_only=True)
    else:  # format 1, or a file that a program has edited and saved again
        contents = torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if version is None:
        raise ValueError(
            f"{path} was not written by Checkpoint. Move it away, or use another directory"
        )
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this Roundel reads up to {FORMAT_VERSION}. "
            "Upgrade Roundel to resume from it"
        )
    entries = {name: one for name, one in contents.items() if name not in RESERVED}
    blocks = list(map(pickle.dumps, contents["per_rank"]))
    if has_outline:
        return Contents(pickle.dumps(entries), blocks, records.sources_in(archive))
    packer = Packer()
    entries = packer.outline_of(mapped(entries, functools.partial(_whole, path)), "")
    return Contents(pickle.dumps(entries), blocks, packer.sources)


def _is_checkpoint(archive: zipfile.ZipFile) -> bool:
    names = archive.namelist()
    if _OUTLINE in names:
        return True
    pickles = (archive.read(name) for name in names if name.endswith("/data.pkl"))
    return any(all(key.encode() in one for key in RESERVED) for one in pickles)


KIND = Kind("Checkpoint", _is_checkpoint, is_private=False)


def _whole(path: Path, keys: Keys, tensor: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    if tensor.to_local().shape != tensor.shape:
        raise ValueError(
            f"{path} has only rank 0's shard of {'.'.join(map(str, keys))}, because an older "
            "Roundel did not gather DTensors. The run cannot be resumed from this file. Use "
            "another directory to start a new one"
        )
    return tensor.to_local()


@dataclass
class _Storage:
    """Stands for a record in the pickle."""

    form: Form
    example: Any  # a real storage of its kind


@dataclass
class _Tensor:
    """Is pickled as the tensor would be."""

    form: Form

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, example, rest = rebuilder_of(self.form.dtype)
        return rebuild, (_Storage(self.form, example), 0, self.form.shape, self.form.strides, *rest)


class _Pickler(pickle.Pickler):
    """Names storages as `torch.save()` does."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.storages: dict[str, torch.UntypedStorage] = {}  # of tensors that have no form

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, _Storage):
            kind, element_size, _ = parts_of_storage(value.example)
            record, dtype = value.form.record, value.form.dtype
            size = torch.Size(value.form.shape).numel() * dtype.itemsize
        elif isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            kind, element_size, storage = parts_of_storage(value)
            record, size = str(len(self.storages)), storage.nbytes()
            self.storages[record] = storage
        else:
            return None
        return "storage", kind, record, "cpu", size // element_size
