"""Shares out an optimizer's update: each parameter has an owner, which alone keeps its state."""

import contextlib
from array import array
from collections.abc import Iterator
from typing import Any

import torch

from roundel import _core
from roundel._balance import assign
from roundel._compat.torch import tree_map_only
from roundel._handles import wait_for_all
from roundel._maximum import start_max
from roundel._objects import allgather_object
from roundel._process_sets import id_of, members_of
from roundel.torch._framework import FRAMEWORK
from roundel.torch._state import NamedTensors
from roundel.torch._structures import broadcast_structure
from roundel.torch._training.options import params_of
from roundel.torch._training.parameters import Parameters

Owners = dict[torch.Tensor, int]  # a rank for each parameter

_ATTRIBUTE = "_roundel_shards"


class Shards:
    """One rank's view of who owns what. It is for the thread that calls step().

    A parameter gets its owner with its first gradient, so frozen and unused ones weigh nothing.
    Until then every rank has its state, if there is any. Loading a state starts that anew.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._process_set = parameters.options.process_set
        self._rank = _core.placement().rank
        self._owners: Owners = {}
        self._has_gathered = False  # whether the others' states are here too, on the host
        vars(parameters.optimizer())[_ATTRIBUTE] = self

    def have_owners(self) -> bool:
        return bool(self._owners)

    def unowned(self) -> list[torch.Tensor]:
        return [param for param in self._parameters.all if param not in self._owners]

    def forget_owners(self, *_optimizer: object) -> None:
        self._owners, self._has_gathered = {}, False

    def refuse_fragment(self, *_optimizer: object) -> None:
        if self._owners and not self._has_gathered:
            raise RuntimeError(
                f"with shard=True, rank {self._rank} has only its part of the optimizer's state. "
                "Call optimizer.consolidate_state_dict() on every rank first, and then "
                "state_dict() on rank 0; or give hvd.Checkpoint the optimizer itself"
            )

    def check_ranks(self, flag: bool = False) -> bool:
        """Collective: raise unless all can take part, and return whether any has set `flag`."""
        self._parameters.refresh()
        state = self._parameters.optimizer().state
        unowned = sum(1 for key, entry in state.items() if entry and key not in self._owners)
        counts = array("q", [len(self._owners), -len(self._owners), unowned, -unowned, flag])
        name, set_id = f"{self._parameters.name()}.owners", id_of(self._process_set)
        work = start_max(counts, name, set_id)
        work.wait()
        if absent := work.absent_ranks():
            raise _core.CollectiveError(
                f"rank {absent[0]} has called join(), but with shard=True it alone can update its "
                "parameters. Give every rank the same number of steps, as prepare() does, or leave "
                "out shard=True"
            )
        if counts[0] + counts[1] or counts[2] + counts[3]:
            raise _core.CollectiveError(
                "with shard=True every rank must start from the same optimizer state, but some "
                "have loaded one that others have not. Load it on every rank, or call "
                "broadcast_optimizer_state() afterwards"
            )
        return counts[4] != 0

    def gather(self, to: int) -> None:
        """Collective: until its next step, rank `to` has the whole state."""
        self.check_ranks()
        params, state = self._parameters.all, self._parameters.optimizer().state
        name, is_wanted = f"{self._parameters.name()}.shard", to == self._rank
        # An owner at a time, so that a GPU holds two shards at most.
        for owner in sorted(set(self._owners.values())):
            indices = [at for at, param in enumerate(params) if self._owners.get(param) == owner]
            shard = {at: state[params[at]] for at in indices if params[at] in state}
            shard = broadcast_structure(shard, owner, name, self._process_set)
            if is_wanted and owner != self._rank:
                for at, entry in shard.items():
                    state[params[at]] = tree_map_only(torch.Tensor, torch.Tensor.cpu, entry)
        self._has_gathered |= is_wanted

    def owners(self) -> Owners:
        return dict(self._owners)

    def own_state_dict(self) -> dict[str, Any]:
        """The optimizer's `state_dict()`, without the entries that other ranks own."""
        had_gathered, self._has_gathered = self._has_gathered, True
        try:
            return self._own_part(self._parameters.optimizer().state_dict(), self._owners)
        finally:
            self._has_gathered = had_gathered

    def with_all_parts(self, outline: dict[str, Any]) -> dict[str, Any]:
        """Collective: add the other ranks' entries to the outline of an `own_state_dict()`."""
        self.check_ranks()
        # By place in `all`, since the ranks' groups may be in other orders.
        numbers = self._numbers_in(outline)
        in_order, state = [numbers[param] for param in self._parameters.all], outline["state"]
        own = {at: state[number] for at, number in enumerate(in_order) if number in state}
        parts = allgather_object(own, f"{self._parameters.name()}.shard", self._process_set)
        whole = {in_order[at]: entry for part in parts for at, entry in part.items()}
        return outline | {"state": dict(sorted(whole.items())) | state}

    def make_room_for(
        self, state_dict: dict[str, Any], owners: Owners | None
    ) -> tuple[dict[str, Any], Owners]:
        """Drop the state. Return this rank's part of another, and the owners, dealt if None."""
        self._parameters.refresh()
        optimizer = self._parameters.optimizer()
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if (saved := [len(group["params"]) for group in state_dict["param_groups"]]) != sizes:
            raise ValueError(f"its groups have {sizes} parameters, and the saved ones {saved}")
        optimizer.state.clear()
        self.forget_owners()
        if owners is None:
            numbers, state = self._numbers_in(state_dict), state_dict["state"]
            self._assign_owners([one for one in self._parameters.all if state.get(numbers[one])])
            owners = self._owners
        return self._own_part(state_dict, owners), dict(owners)

    def load_own(self, part: dict[str, Any], owners: Owners) -> None:
        self._parameters.optimizer().load_state_dict(part)
        self._owners = owners

    @contextlib.contextmanager
    def updating_own(self) -> Iterator[None]:
        """Collective, after check_ranks(): hide others' gradients, and then take their weights."""
        updated = [pair for pair in self._parameters.named() if pair[1].grad is not None]
        self._assign_owners([param for _, param in updated])
        hidden = {param: param.grad for _, param in updated if self._owners[param] != self._rank}
        try:
            for param in hidden:
                param.grad = None
            yield
        finally:
            for param, gradient in hidden.items():
                param.grad = gradient
        self._share(updated)
        for param in hidden:  # or only its owner would notice a backward pass with old weights
            torch.autograd.graph.increment_version(param)

    def _numbers_in(self, state_dict: dict[str, Any]) -> dict[torch.Tensor, int]:
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        return dict(zip(params_of(self._parameters.optimizer()), numbers, strict=True))

    def _own_part(self, state_dict: dict[str, Any], owners: Owners) -> dict[str, Any]:
        numbers, entries = self._numbers_in(state_dict), state_dict["state"].items()
        others = {numbers.get(param) for param, owner in owners.items() if owner != self._rank}
        return state_dict | {"state": {key: one for key, one in entries if key not in others}}

    def _assign_owners(self, params: list[torch.Tensor]) -> None:
        new = [param for param in params if param not in self._owners]
        if not new and not self._has_gathered:
            return
        loads = dict.fromkeys(members_of(self._process_set), 0)
        for param, owner in self._owners.items():
            loads[owner] += param.numel()
        self._owners.update(zip(new, assign([param.numel() for param in new], loads), strict=True))
        state = self._parameters.optimizer().state
        for param, owner in self._owners.items():
            if owner != self._rank:
                state.pop(param, None)
        self._has_gathered = False

    def _share(self, updated: NamedTensors) -> None:
        name, set_id = f"{self._parameters.name()}.shard", id_of(self._process_set)
        shards: dict[int, tuple[list[object], list[str]]] = {}
        for label, param in updated:
            weights, labels = shards.setdefault(self._owners[param], ([], []))
            weights.append(FRAMEWORK.writable(param.detach(), False))
            labels.append(label)
        wait_for_all(
            [
                _core.broadcast(weights, owner, f"{name}.{owner}", set_id, labels=labels)
                for owner, (weights, labels) in shards.items()
            ]
        )


def shards_of(optimizer: object) -> Shards | None:
    """It sees through wrappers that pass attributes on, as Lightning's does."""
    is_optimizer = isinstance(optimizer, torch.optim.Optimizer)
    return getattr(optimizer, _ATTRIBUTE, None) if is_optimizer else None
