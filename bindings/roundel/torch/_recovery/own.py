"""The part of a job's state that differs between ranks."""

import numbers
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Sampler

from roundel import _core
from roundel._compat.torch import version_of
from roundel._objects import allgather_object
from roundel._recovery.archive import Found
from roundel._recovery.differences import fingerprint
from roundel._recovery.randomness import for_this_rank
from roundel.torch._data import randomness
from roundel.torch._data.loader import is_sharded, load_position, position_of
from roundel.torch._data.samplers import is_stateful, samplers_of
from roundel.torch._data.separation import separation
from roundel.torch._data.stateful import saves_itself
from roundel.torch._instances import instances_of
from roundel.torch._recovery import gradients
from roundel.torch._recovery.objects import optimizers_in
from roundel.torch._recovery.outlines import Packer, Unpacker
from roundel.torch._recovery.sampler import ElasticSampler
from roundel.torch._training.options import params_of
from roundel.torch._training.reducer import Progress


def is_only_own(value: object) -> bool:
    """Whether the value's state is purely per-rank, as a loader's or a generator's is."""
    is_plain_sampler = isinstance(value, Sampler) and not is_stateful(value)
    return is_plain_sampler or isinstance(value, (DataLoader, *randomness.KINDS))


class OwnState:
    """One rank's random generators, loader positions and gradients."""

    def __init__(self, owner: object) -> None:
        """`owner` is the Checkpoint or TorchState, whose attributes are the program's values."""
        self._owner = weakref.ref(owner)
        self._entries: dict[str, Any] = {}
        self._loaders: dict[str, DataLoader[Any]] = {}  # whose positions are kept
        self._restored: list[gradients.Restored] = []

    def track(self, name: str, value: object) -> None:
        found = _loaders_of(value) if isinstance(value, Sampler) else [value]
        loaders = [one for one in found if isinstance(one, DataLoader) and _is_followed(one)]
        if isinstance(value, Sampler) and len(loaders) != 1 and not is_stateful(value):
            raise TypeError(
                f"{name} is a sampler that {len(loaders)} DataLoaders use, but its position can be "
                "saved only through exactly one. Create the DataLoader first, and pass that in "
                f"place of {name}"
            )
        self._entries[name] = value
        for optimizer in optimizers_in(value).values():
            gradients.follow_steps(optimizer)
        previous = self._loaders.pop(name, None)
        if len(loaders) == 1:
            self._loaders[name] = loaders[0]
            position = position_of(loaders[0])
            if weakref.ref(self) not in position.watchers:
                position.watchers.append(weakref.ref(self))
            if previous is not None:
                position_of(previous).hand_over_to(position)

    def epoch(self) -> int:
        """The entry named `epoch`, which may be in a dict."""
        values = getattr(self._owner(), "__dict__", {})
        tables = (one for name, one in values.items() if isinstance(one, dict) and name[0] != "_")
        found = (table.get("epoch") for table in (values, *tables))
        return next((int(one) for one in found if isinstance(one, numbers.Integral)), 0)

    def training(self) -> object:
        """The counts of writes to the optimizers' parameters and gradients, if there are any."""
        return [
            (
                version_of(param),
                None if param.grad is None else (id(param.grad), version_of(param.grad)),
            )
            for optimizer in self._optimizers().values()
            for param in params_of(optimizer)
        ] or None

    def begin_pass(self, is_resumed: bool) -> None:
        for one in self._restored if is_resumed else ():
            one.put_back_if_cleared()
        if is_resumed or not self._is_mid_pass():  # or else this is another loader, as to validate
            self._restored = []

    def describe(self, packer: Packer, call: str) -> dict[str, Any]:
        """Return the outline of this rank's state, to be saved.

        It is collective, and `call` is the name under which a deadlock table shows it.
        """
        if separation().has_begun:
            separation().separate()  # if the program has just seeded all ranks alike again
        entries = {name: position_of(one).state_dict() for name, one in self._loaders.items()}
        entries |= self._generator_states()
        for name, value in self._entries.items():
            if isinstance(value, DataLoader) and name not in self._loaders:
                entries[name] = value.state_dict()  # type: ignore[attr-defined]
        return {
            "random": randomness.global_state(),
            "entries": entries,
            "gradients": self._describe_gradients(packer, call),
            "paddings": {name: one._padding for name, one in self._elastic_samplers().items()},
        }

    def make_room_for_gradients(self, blocks: Sequence[Mapping[str, Any]], found: Found) -> None:
        """Clear the gradients, or raise if the saved ones cannot take their place."""
        for name, optimizer in self._optimizers().items():
            try:
                for saved in _saved(name, blocks):
                    gradients.check_fit(optimizer, saved, found.size)
            except ValueError as error:
                raise ValueError(
                    f"{found.path} is from part-way through an accumulation of {name}, and "
                    f"{error}. Resume with the set-up that saved it, and save again right after an "
                    "optimizer step. That file will not have this restriction"
                ) from None
        for optimizer in self._optimizers().values():
            gradients.clear(optimizer)

    def adopt_gradients(self, blocks: Sequence[Mapping[str, Any]], found: Found) -> None:
        """It is collective, and must follow the optimizers' states."""
        unpacker, taken = Unpacker(), set[torch.Tensor]()
        resumes = [
            gradients.expect(optimizer, saved, found.size, unpacker, taken)
            for name, optimizer in self._optimizers().items()
            if (saved := _saved(name, blocks))
        ]
        found.deliver(unpacker.sinks)
        for resume in resumes:
            resume()

    def adopt(self, own: Mapping[str, Any], saved_size: int) -> None:
        """Load all but the gradients. It is collective, and must follow the shared state.

        A rank that is new to the job is given rank 0's.
        """
        own = for_this_rank(own, saved_size, self._random_state)
        for name, state in own["entries"].items():
            value = self._entries.get(name)
            if name in self._loaders:
                if not load_position(self._loaders[name], state):
                    del self._loaders[name]
            elif isinstance(value, randomness.KINDS):
                randomness.set_state(value, state)
            elif isinstance(value, DataLoader):
                value.load_state_dict(state)  # type: ignore[attr-defined]
        for name, sampler in self._elastic_samplers().items():
            if name in own["paddings"] and saved_size == _core.placement().size:
                sampler._pad_with(own["paddings"][name])
        if "buffers" in own:
            self._adopt_buffers(own["buffers"])
        is_mid_pass = self._is_mid_pass()
        self._restored = [
            gradients.Restored(optimizer, progress)
            for name, optimizer in self._optimizers().items()
            for saved in _saved(name, [own])
            if is_mid_pass and (progress := Progress(*saved["progress"])).is_pending
        ]
        randomness.set_global_state(own["random"])
        separation().after_restore()

    def _is_mid_pass(self) -> bool:
        return any(position_of(one).will_resume() for one in self._loaders.values())

    def _random_state(self) -> dict[str, Any]:
        loaders = {name: position_of(one).random_state() for name, one in self._loaders.items()}
        return {"random": randomness.global_state(), "entries": loaders | self._generator_states()}

    def _generator_states(self) -> dict[str, Any]:
        entries, kinds = self._entries.items(), randomness.KINDS
        return {name: randomness.state_of(one) for name, one in entries if isinstance(one, kinds)}

    def _elastic_samplers(self) -> dict[str, ElasticSampler]:
        return {
            name: one
            for name, value in self._entries.items()
            for one in (samplers_of(value) if isinstance(value, DataLoader) else [value])
            if isinstance(one, ElasticSampler)
        }

    def _optimizers(self) -> dict[str, torch.optim.Optimizer]:
        found = {
            name + suffix: optimizer
            for name, value in self._entries.items()
            for suffix, optimizer in optimizers_in(value).items()
        }
        # One that is an entry itself keeps that name.
        entries = list(map(id, self._entries.values()))
        return {
            name: one
            for name, one in found.items()
            if name in self._entries or id(one) not in entries
        }

    def _describe_gradients(self, packer: Packer, call: str) -> dict[str, Any]:
        optimizers = self._optimizers()
        described = {name: gradients.describe(one) for name, one in optimizers.items()}
        outlines: dict[str, Any] = packer.outline_of(described, "gradients")
        own = {name: fingerprint(one["gradients"]) for name, one in outlines.items()}
        by_rank = allgather_object(own, call)
        for name, optimizer in optimizers.items():
            if all((other or {}).get(name) == own[name] for other in by_rank):
                gradients.note_same_on_all_ranks(optimizer, outlines[name])
        return outlines

    def _adopt_buffers(self, saved: Mapping[str, torch.Tensor]) -> None:
        """Format 1 has a rank's own buffers here, and not among its changes."""
        for name, module in self._entries.items():
            if isinstance(module, torch.nn.Module):
                for key, buffer in module.state_dict().items():
                    own = saved.get(f"{name}.{key}")
                    if own is not None and own.shape == buffer.shape:
                        buffer.copy_(own)


def _saved(name: str, blocks: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [block["gradients"][name] for block in blocks if name in block.get("gradients", ())]


def _is_followed(loader: DataLoader[Any]) -> bool:
    return is_sharded(loader) or not saves_itself(loader)


def _loaders_of(sampler: object) -> list[DataLoader[Any]]:
    loaders = instances_of(DataLoader)
    return [loader for loader in loaders if any(one is sampler for one in samplers_of(loader))]
