"""Saves and resumes a PyTorch run. The format of the files is in docs/recovery.md."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from roundel._process_sets import global_process_set
from roundel._recovery.archive import Archive
from roundel._recovery.series import Series
from roundel.torch._data.samplers import is_stateful
from roundel.torch._recovery.own import OwnState, is_only_own
from roundel.torch._recovery.plain import like, plain
from roundel.torch._structures import broadcast_structure
from roundel.torch._training.sharding import shards_of, whole_state_dict

FORMAT_VERSION = 1

_RESERVED = "format_version", "per_rank", "restore", "save"


class Checkpoint:
    """Saves a run in `directory`, and resumes it. Every rank makes every call.

    Each keyword argument becomes an attribute, and is saved: a model, an optimizer or anything
    else with `state_dict()`; a DataLoader or its sampler; a random generator; or a plain value
    such as `epoch=0`, which the program then keeps up to date. So is each rank's random state.

    Args:
        directory: Where rank 0 writes. The ranks need not share it.
        keep: How many of the newest files stay; None for all.
    """

    _archive: Archive
    _own: OwnState

    def __init__(
        self, directory: str | os.PathLike[str], *, keep: int | None = 3, **entries: Any
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be 1 or more, or None for all, but is {keep!r}")
        series = Series(Path(directory).expanduser().absolute(), "checkpoint", ".pt")
        vars(self).update(_archive=Archive(series, keep, "Checkpoint"), _own=OwnState(self))
        for name, value in entries.items():
            if name in _RESERVED or name.startswith("_"):
                raise ValueError(f"a checkpoint's entry cannot be named {name!r}")
            self._own.track(name, value)
            vars(self)[name] = value
            if not is_only_own(value) and not is_stateful(value):
                plain(name, value)  # refused now, and not after the first epoch

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, name) is not value:  # which raises for one that would not be restored
            self._own.track(name, value)
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this checkpoint has no entry {name!r}; pass it to Checkpoint()")

    def save(self) -> Path:
        """Write a new file, and return its path once it is on the disk. Call it between steps.

        Raises OSError on every rank if it cannot be written.
        """
        own = _dump_block(plain("a loader's or a sampler's state", self._own.describe()))
        # On every rank, since an object's state_dict() may be a collective.
        shared = {
            name: whole_state_dict(value, 0) if is_stateful(value) else value
            for name, value in self._shared_entries().items()
        }

        def fill(file: BinaryIO, blocks: list[bytes]) -> None:
            contents = {name: plain(name, state) for name, state in shared.items()}
            per_rank = list(map(_load_block, blocks))
            with _checksums():
                torch.save(
                    {"format_version": FORMAT_VERSION, **contents, "per_rank": per_rank}, file
                )

        return self._archive.write(own, fill)

    def restore(self) -> Path | None:
        """Load the newest undamaged file, and return its path, or None if there is no file yet.

        Call it just before the loop, since it also sets the random state.
        """
        found = self._archive.read(self._load)
        if found is None:
            return None
        shared, blocks = found.contents or (None, [])
        own, saved_size = self._archive.scatter(blocks, found.reader)
        shared = broadcast_structure(shared, found.reader, "Checkpoint", global_process_set)
        for name, state in shared.items():
            try:
                self._install(name, state)
            except (KeyError, RuntimeError, TypeError, ValueError) as error:
                raise ValueError(f"{name} does not fit the one in {found.path}: {error}") from error
        self._own.adopt(_load_block(own), saved_size)
        return found.path

    def _shared_entries(self) -> dict[str, Any]:
        entries = vars(self).items()
        return {name: one for name, one in entries if name[0] != "_" and not is_only_own(one)}

    def _load(self, path: Path) -> tuple[dict[str, Any], list[bytes]]:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        version = contents.get("format_version") if isinstance(contents, dict) else None
        if version is None:
            raise ValueError(f"{path} was not written by Checkpoint; name another directory")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this Roundel reads {FORMAT_VERSION}; "
                "upgrade it"
            )
        entries = self._shared_entries()
        for name, value in entries.items():
            if is_stateful(value) and name not in contents:
                held = ", ".join(key for key in contents if key not in _RESERVED)
                raise ValueError(f"{path} has no entry {name!r}, but only: {held}")
        shared = {name: contents[name] for name in entries if name in contents}
        return shared, list(map(_dump_block, contents["per_rank"]))

    def _install(self, name: str, state: Any) -> None:
        live = vars(self)[name]
        if (shards := shards_of(live)) is not None:
            live.load_state_dict(state)
            shards.keep_own_state()
        elif is_stateful(live):
            live.load_state_dict(like(live.state_dict(), state))
        # The program may hold these under names of its own.
        elif isinstance(live, dict) and isinstance(state, dict):
            state = like(live, state)
            live.clear()
            live.update(state)
        elif isinstance(live, list) and isinstance(state, list):
            live[:] = like(live, state)
        elif _is_same_kind_of_tensor(live, state):
            live.detach().copy_(state)
        else:
            vars(self)[name] = state


def _is_same_kind_of_tensor(one: object, other: object) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return False
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def _dump_block(own: dict[str, Any]) -> bytes:
    block = io.BytesIO()
    torch.save(own, block)
    return block.getvalue()


def _load_block(block: bytes) -> Any:
    return torch.load(io.BytesIO(block), map_location="cpu", weights_only=True)


@contextlib.contextmanager
def _checksums() -> Iterator[None]:
    """Turn on torch.save()'s checksums, without which a file would look damaged.

    From PyTorch 2.6 on, a program can turn them off.
    """
    serialization = torch.serialization
    if not hasattr(serialization, "get_crc32_options") or serialization.get_crc32_options():
        yield
        return
    serialization.set_crc32_options(True)
    try:
        yield
    finally:
        serialization.set_crc32_options(False)
