"""Saves and resumes a PyTorch run. The format of the files is in docs/recovery.md."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from roundel._recovery import differences
from roundel._recovery.archive import Archive, Found
from roundel._recovery.series import Series
from roundel._recovery.together import on_all_ranks
from roundel.torch._data.samplers import is_stateful
from roundel.torch._recovery import checkpoint_file, objects
from roundel.torch._recovery.outlines import Packer, Unpacker, mapped
from roundel.torch._recovery.own import OwnState, is_only_own
from roundel.torch._recovery.plain import like, plain

_NAME = checkpoint_file.KIND.name
_RESERVED = *checkpoint_file.RESERVED, "restore", "save"


class Checkpoint:
    """Saves a training run to a folder, and resumes it from there.

    Each entry becomes an attribute of the checkpoint. Every rank's random state is saved too, so
    with the same number of ranks a run continues bit for bit, even from the middle of an epoch. On
    GPUs that needs deterministic mode. Every rank must make every call.

    ```python
    checkpoint = hvd.Checkpoint("runs/a", model=model, optimizer=optimizer, loader=loader, epoch=0)
    checkpoint.restore()
    while checkpoint.epoch < 90:
        for batch in loader:
            train_step(batch)
        checkpoint.epoch += 1
        checkpoint.save()
    ```

    Args:
        directory: The folder in which rank 0 writes the files. Other hosts need not see it.
        keep: How many of the newest files to keep, or `None` to keep all.
        from_rank_0: The names of entries for which every rank is restored to rank 0's value. For
            all other entries each rank gets its own value back, and if those differ, the run cannot
            be resumed with another number of ranks.
        **entries: What to save: a model, an optimizer or any other object with `state_dict()` and
            `load_state_dict()`; a DataLoader or its sampler; a random generator; or a plain value
            such as `epoch=0`, which you then update through the attribute.

    Raises:
        TypeError: An entry holds something that `torch.load(weights_only=True)` cannot load.
        ValueError: `keep` is less than 1, an entry has a reserved name, or `from_rank_0` names an
            entry that does not exist.
    """

    _archive: Archive
    _from_rank_0: frozenset[str]
    _own: OwnState

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        from_rank_0: Iterable[str] = (),
        **entries: Any,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be 1 or more, or None for all, but is {keep!r}")
        series = Series(Path(directory).expanduser().absolute(), "checkpoint", ".pt")
        vars(self).update(
            _archive=Archive(series, keep, checkpoint_file.KIND),
            _from_rank_0=differences.checked_names(from_rank_0, entries),
            _own=OwnState(self),
        )
        for name, value in entries.items():
            if name in _RESERVED or name.startswith("_"):
                raise ValueError(
                    f"a checkpoint's entry cannot be named {name!r}, because that name is "
                    "reserved. Choose another"
                )
            self._own.track(name, value)
            vars(self)[name] = value
            if not is_only_own(value) and not is_stateful(value):
                # Refused now, and not after the first epoch.
                plain(name, mapped(value, lambda *_: None))

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, name) is not value:  # which raises for one that would not be restored
            self._own.track(name, value)
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this checkpoint has no entry {name!r}; pass it to Checkpoint()")

    def save(self) -> Path:
        """Write a new checkpoint file, and delete the oldest ones beyond `keep`.

        Every rank must call it. It may come after any batch, even part-way through a gradient
        accumulation.

        Returns:
            The path of the file, which is on disk by then.

        Raises:
            OSError: The file cannot be written, or another job is using the folder. Every rank
                raises it, and earlier files are unharmed.
        """
        packer, live = Packer(), self._entries()

        def outline_all() -> tuple[dict[str, Any], dict[str, Any]]:
            outlines = {name: _outline_of(one, name, packer) for name, one in live.items()}
            own = self._own.describe(packer, "Checkpoint.save")
            # Last, since the other ranks would miss a rank that raises between collectives.
            checked = {name: plain(name, one) for name, one in outlines.items()}
            return checked, plain("a loader's or a sampler's state", own)

        entries, own = on_all_ranks(outline_all, _NAME)
        buffers = {name: objects.buffers_in(one) for name, one in live.items()}
        # A model that gathers its state on rank 0, as FSDP can, has none on the others.
        models = {name for name, one in live.items() if isinstance(one, torch.nn.Module)}
        compared = {name: one for name, one in entries.items() if name not in models or one}
        own |= differences.describe(compared, lambda name, keys: keys in buffers[name], _NAME)
        return self._archive.write(
            pickle.dumps(own),
            packer.sources,
            lambda archive, blocks: checkpoint_file.write(archive, entries, blocks),
        )

    def restore(self) -> Path | None:
        """Load the newest undamaged checkpoint file into the entries, if there is one.

        Every rank must call it. Call it just before the training loop, because it also sets the
        random state.

        Returns:
            The path of the file, or `None` if the folder has no checkpoint yet.

        Raises:
            OSError: There are checkpoint files, but all are damaged.
            ValueError: The file does not fit the entries, or cannot be resumed with this number of
                ranks.
        """
        # a job that trains will also save
        if any(map(objects.optimizers_in, self._entries().values())):
            self._archive.reserve_if_free()
        with self._archive.read(checkpoint_file.read) as found:
            if found is None:
                return None
            blocks, unpacker = list(map(pickle.loads, found.blocks)), Unpacker()
            loads = on_all_ranks(lambda: self._expect(found, blocks, unpacker), _NAME)
            found.deliver(unpacker.sinks)
            on_all_ranks(lambda: [load() for load in loads], _NAME)
            self._own.adopt_gradients(blocks, found)
            self._own.adopt(blocks[0], found.size)
            return found.path

    def _entries(self) -> dict[str, Any]:
        entries = vars(self).items()
        return {name: one for name, one in entries if name[0] != "_" and not is_only_own(one)}

    def _expect(
        self, found: Found, blocks: list[dict[str, Any]], unpacker: Unpacker
    ) -> list[Callable[[], None]]:
        """Return the functions that load the entries, once the records have arrived."""
        live, firsts = self._entries(), pickle.loads(found.shared)
        waived = self._from_rank_0.union(blocks[0].get("differing", {}).keys() - live.keys())
        saved = differences.resolve(firsts, blocks[0], waived, found)
        for name, value in live.items():
            if is_stateful(value) and saved.get(name) is None:
                raise ValueError(
                    f"{found.path} has no entry {name!r}, but only: {', '.join(saved)}. Use the "
                    "names that it was saved with, or another directory to start a new run"
                )
        self._own.make_room_for_gradients(blocks, found)
        loads = []
        for name in filter(saved.__contains__, live):
            with _naming_misfit(name, found.path):
                if is_stateful(live[name]):
                    load = objects.expect_state(live[name], saved[name], unpacker)
                else:
                    value = objects.expect_value(live[name], saved[name], unpacker)
                    load = functools.partial(self._install, name, value)
            loads.append(_naming_misfit(name, found.path)(load))
        return loads

    def _install(self, name: str, arrived: Callable[[], Any]) -> None:
        live, state = vars(self)[name], arrived()
        # Restore containers and tensors in place, since the program may hold other references to
        # them.
        if isinstance(live, dict) and isinstance(state, dict):
            state = like(live, state)
            live.clear()
            live.update(state)
        elif isinstance(live, list) and isinstance(state, list):
            live[:] = like(live, state)
        elif _is_same_kind_of_tensor(live, state):
            live.detach().copy_(state)
        else:
            vars(self)[name] = state


def _outline_of(value: Any, name: str, packer: Packer) -> Any:
    if is_stateful(value):
        return objects.whole_outline_of(value, name, packer)
    return packer.outline_of(value, name)


def _is_same_kind_of_tensor(one: object, other: object) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return False
    return (one.shape, one.dtype) == (other.shape, other.dtype)


@contextlib.contextmanager
def _naming_misfit(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{name} does not fit the one in {path}: {error}\nCreate it as it was when it was "
            "saved, or use another directory to start a new run"
        ) from error
