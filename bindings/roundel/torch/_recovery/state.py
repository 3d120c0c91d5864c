"""The elastic state of a PyTorch job."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from roundel._basics import Adasum
from roundel._recovery import commits, differences, records
from roundel._recovery.state import ObjectState
from roundel._recovery.together import on_all_ranks
from roundel.torch._optimizer import wrapped_optimizers
from roundel.torch._recovery import objects
from roundel.torch._recovery.dtensors import is_dtensor
from roundel.torch._recovery.handlers import StateDictHandler, StateHandler, handler_for
from roundel.torch._recovery.outlines import Keys, Packer, Unpacker, has, is_form
from roundel.torch._recovery.own import OwnState, is_only_own
from roundel.torch._training.options import params_of

_STATE = "_saved"  # the key in a commit, and the handler's attribute, for an object's state


class TorchState(ObjectState):
    """The state that an elastic PyTorch job saves with `commit()`, and resumes from.

    Each entry becomes an attribute. Objects with `state_dict()` and `load_state_dict()` are
    restored in place. After a restart, so are DataLoaders, samplers and random generators. Any
    other value is pickled. `commit()` and the other methods of `State` are inherited.

    ```python
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, loader=loader, epoch=0)
    ```

    Args:
        model: The model, if there is one.
        optimizer: The optimizer, if there is one.
        from_rank_0: The names of entries for which every rank gets rank 0's value after a restart.
            For all other entries each rank gets its own value back, and if those differ, the job
            cannot resume with another number of ranks.
        **kwargs: More entries, such as a scheduler, a loader or `epoch=0`.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        from_rank_0: Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        handlers: dict[str, StateHandler] = {}
        own, values = OwnState(self), {}
        for name, value in {"model": model, "optimizer": optimizer, **kwargs}.items():
            if (handler := handler_for(value)) is not None:
                handlers[name] = handler
            elif not is_only_own(value):
                values[name] = value
                continue
            own.track(name, value)
            vars(self)[name] = value
        super().__init__(**values)
        self._own, self._handlers = own, handlers
        self._from_rank_0 = differences.checked_names(from_rank_0, self._names())

    def __setattr__(self, name: str, value: Any) -> None:
        handler = vars(self).get("_handlers", {}).get(name)
        if handler is not None:
            handler.set_value(value)
        if handler is not None or (is_only_own(value) and name in vars(self)):
            self._own.track(name, value)
        super().__setattr__(name, value)

    def save(self) -> None:
        """Keep a copy of each object's state on this rank, for `restore()` to go back to.

        Plain values are pickled. Use `commit()` for a save that survives a restart.
        """
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        """Put every object and value back as it was at the last `save()` or `commit()`."""
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        """Give every rank the current objects of rank 0, and the values that it last saved.

        Every rank must call it. A function that is decorated with `run` does so as it starts.
        Entries that hold DTensors are left as they are.
        """
        for name, handler in self._handlers.items():
            if name not in self._unsynced or not isinstance(handler, StateDictHandler):
                handler.sync()
        unsynced, self._unsynced = self._unsynced, {*self._unsynced, *self._sharded_values()}
        try:
            super().sync()
        finally:
            self._unsynced = unsynced

    def _names(self) -> Collection[str]:
        return [*super()._names(), *self._handlers]

    def _fingerprints(self) -> dict[str, str]:
        """Add the objects that differ between ranks by design, so that sync() leaves them alone."""
        apart = [name for name, one in self._built_in().items() if _is_trained_apart(one.value)]
        return super()._fingerprints() | dict.fromkeys(apart, "")

    def _may_differ(self) -> Callable[[str, Keys], bool]:
        """Also let buffers, and the attributes of custom handlers, differ between ranks."""
        inherited = super()._may_differ()
        buffers = {name: objects.buffers_in(one.value) for name, one in self._built_in().items()}

        def may_differ(name: str, keys: Keys) -> bool:
            if name in buffers:
                return keys[1:] in buffers[name] or keys[:1] not in ((), (_STATE,))
            return name in self._handlers or inherited(name, keys)

        return may_differ

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any], records.Sources]:
        entries, packer = super()._describe()[0], Packer()
        for name, handler in self._handlers.items():
            attributes = vars(handler).items()
            entries[name] = {key: one for key, one in attributes if one is not handler.value}
        for name, handler in self._built_in().items():
            # Read from the live object, which equals the copy that was just saved and is still on
            # its device.
            entries[name][_STATE] = objects.whole_outline_of(handler.value, name, packer)
        for name in self._sharded_values():
            entries[name] = packer.outline_of(entries[name], name)
        return entries, self._own.describe(packer, "State.commit"), packer.sources

    def _adopt(self, commit: commits.Commit) -> None:
        unpacker, found = Unpacker(), commit.found
        loads = on_all_ranks(functools.partial(self._expect, commit, unpacker), commits.NAME)
        found.deliver(unpacker.sinks)
        on_all_ranks(lambda: [load() for load in loads], commits.NAME)
        self._own.adopt_gradients(commit.blocks, found)
        for name, handler in self._handlers.items():
            vars(handler).update(commit.entries[name])
        for handler in self._built_in().values():
            StateDictHandler.save(handler)
        super()._adopt(commit)

    def _expect(self, commit: commits.Commit, unpacker: Unpacker) -> list[Callable[[], None]]:
        """Return the functions that load the objects, once the records have arrived."""
        saved = commit.entries
        if missing := [name for name in self._handlers if not isinstance(saved.get(name), dict)]:
            raise ValueError(
                f"the last commit has no {min(missing)!r}, so it was probably written by another "
                "program. Use a different --state-dir"
            )
        self._own.make_room_for_gradients(commit.blocks, commit.found)
        loads = [
            objects.expect_state(handler.value, saved[name].pop(_STATE), unpacker)
            for name, handler in self._built_in().items()
        ]
        values = {
            name: objects.expect_value(live, saved[name], unpacker)
            for name, live in self._saved_state.items()
            if has(saved.get(name), is_form)
        }
        return [*loads, lambda: saved.update({name: value() for name, value in values.items()})]

    def _sharded_values(self) -> list[str]:
        return [name for name, one in self._saved_state.items() if has(one, is_dtensor)]

    def _adopt_own(self, own: Any, saved_size: int) -> None:
        self._own.adopt(own, saved_size)

    def _built_in(self) -> dict[str, StateDictHandler]:
        handlers = self._handlers.items()
        return {name: one for name, one in handlers if isinstance(one, StateDictHandler)}


def _is_trained_apart(value: object) -> bool:
    """Whether it is a process set's model or optimizer, or an optimizer with Adasum."""
    params = set(value.parameters()) if isinstance(value, torch.nn.Module) else set()
    optimizers: list[Any] = wrapped_optimizers()
    return any(
        one.process_set.process_set_id != 0 or (one.op == Adasum and one is value)
        for one in optimizers
        if one is value or not params.isdisjoint(params_of(one))
    )
