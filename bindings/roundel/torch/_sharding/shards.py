"""Divides an optimizer's update: each parameter has an owner, which alone keeps its state."""

import contextlib
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from roundel import _core
from roundel._balance import assign
from roundel._compat.torch import increment_versions, tree_map_only
from roundel._maximum import start_max
from roundel._objects import allgather_object
from roundel._process_sets import id_of, members_of
from roundel.torch._framework import FRAMEWORK
from roundel.torch._structures import broadcast_structure
from roundel.torch._training.optimizer_state import SHARDS_ATTRIBUTE
from roundel.torch._training.options import params_of
from roundel.torch._training.parameters import Parameters

Owners = dict[torch.Tensor, int]  # a rank for each parameter


class _Update(NamedTuple):
    """The plan of a sharded step. It is reused while the same parameters have gradients."""

    params: list[torch.Tensor]  # all of them
    has_gradient: list[bool]
    hidden: list[torch.Tensor]  # those with a gradient that other ranks own
    weights: list[object]  # those with a gradient, and then their owners and labels
    owners: list[int]
    labels: list[str]


class Shards:
    """Records which rank owns each parameter. Only the thread that calls step() uses it.

    A parameter gets its owner with its first gradient, so frozen and unused ones do not affect the
    balance. Until then every rank keeps its state, if there is any. Loading a state clears the
    owners.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._process_set = parameters.options.process_set
        self._rank = _core.placement().rank
        self._owners: Owners = {}
        self._owned_ids: set[int] = set()  # ids, since Tensor.__hash__ is slow Python code
        self._update: _Update | None = None
        self._has_gathered = False  # whether the others' states are here too, on the host
        vars(parameters.optimizer())[SHARDS_ATTRIBUTE] = self

    def have_owners(self) -> bool:
        return bool(self._owners)

    def unowned(self) -> list[torch.Tensor]:
        return [param for param in self._parameters.all if id(param) not in self._owned_ids]

    def forget_owners(self, *_optimizer: object) -> None:
        self._set_owners({})
        self._has_gathered = False

    def refuse_fragment(self, *_optimizer: object) -> None:
        if self._owners and not self._has_gathered:
            raise RuntimeError(
                f"with shard=True, rank {self._rank} has only its part of the optimizer's state. "
                "Call optimizer.consolidate_state_dict() on every rank first, and then "
                "state_dict() on rank 0; or give hvd.Checkpoint the optimizer itself"
            )

    def check_ranks(self, flag: bool = False) -> bool:
        """Raise if a rank has joined or has a different state. It is collective.

        Returns whether any rank has set `flag`.
        """
        self._parameters.refresh()
        state = self._parameters.optimizer().state
        owned = self._owned_ids
        unowned = len([key for key, entry in state.items() if entry and id(key) not in owned])
        counts = array("q", [len(self._owners), -len(self._owners), unowned, -unowned, flag])
        name, set_id = f"{self._parameters.name()}.owners", id_of(self._process_set)
        work = start_max(counts, name, set_id)
        work.wait()
        if absent := work.absent_ranks():
            raise _core.CollectiveError(
                f"rank {absent[0]} has called join(), but with shard=True every rank must take "
                "part in every step, because no other rank updates its parameters. Give every rank "
                "the same number of steps, as prepare() does, or leave out shard=True"
            )
        if counts[0] + counts[1] or counts[2] + counts[3]:
            raise _core.CollectiveError(
                "with shard=True every rank must start from the same optimizer state, but some "
                "have loaded one that others have not. Load it on every rank, or call "
                "broadcast_optimizer_state() afterwards"
            )
        return counts[4] != 0

    def gather(self, to: int) -> None:
        """Give rank `to` the whole state, until its next step. It is collective."""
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
        """Add the other ranks' entries to an `own_state_dict()`'s outline. It is collective."""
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
        """Free the current state, and return this rank's part of `state_dict` and the owners.

        If `owners` is None, they are assigned afresh.
        """
        self._parameters.refresh()
        optimizer = self._parameters.optimizer()
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if (saved := [len(group["params"]) for group in state_dict["param_groups"]]) != sizes:
            raise ValueError(
                f"its parameter groups have {sizes} parameters, but the saved groups have {saved}"
            )
        optimizer.state.clear()
        self.forget_owners()
        if owners is None:
            numbers, state = self._numbers_in(state_dict), state_dict["state"]
            self._assign_owners([one for one in self._parameters.all if state.get(numbers[one])])
            owners = self._owners
        return self._own_part(state_dict, owners), dict(owners)

    def load_own(self, part: dict[str, Any], owners: Owners) -> None:
        self._parameters.optimizer().load_state_dict(part)
        self._set_owners(owners)

    @contextlib.contextmanager
    def updating_own(self) -> Iterator[None]:
        """Hide the gradients that other ranks own for the block, and then allgather the weights.

        It is collective, and must follow check_ranks().
        """
        update = self._plan_update()
        gradients = [param.grad for param in update.hidden]
        try:
            for param in update.hidden:
                param.grad = None
            yield
        finally:
            for param, gradient in zip(update.hidden, gradients, strict=True):
                param.grad = gradient
        name, set_id = f"{self._parameters.name()}.weights", id_of(self._process_set)
        _core.allgather_into(
            update.weights, None, update.owners, name, set_id, labels=update.labels
        ).wait()
        # Otherwise only a parameter's owner would notice a backward pass with old weights.
        increment_versions(update.hidden)

    def _plan_update(self) -> _Update:
        params, last = self._parameters.all, self._update
        has_gradient = [param.grad is not None for param in params]
        is_same = last is not None and last.params is params and last.has_gradient == has_gradient
        if last is not None and is_same and not self._has_gathered:
            return last
        updated = [pair for pair in self._parameters.named() if pair[1].grad is not None]
        self._assign_owners([param for _, param in updated])
        self._update = _Update(
            params,
            has_gradient,
            hidden=[param for _, param in updated if self._owners[param] != self._rank],
            weights=[FRAMEWORK.writable(param, False) for _, param in updated],
            owners=[self._owners[param] for _, param in updated],
            labels=[label for label, _ in updated],
        )
        return self._update

    def _set_owners(self, owners: Owners) -> None:
        self._owners, self._owned_ids, self._update = owners, set(map(id, owners)), None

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
        dealt = assign([param.numel() for param in new], loads)
        self._set_owners(self._owners | dict(zip(new, dealt, strict=True)))
        state = self._parameters.optimizer().state
        for param, owner in self._owners.items():
            if owner != self._rank:
                state.pop(param, None)
        self._has_gathered = False


def shards_of(optimizer: object) -> Shards | None:
    """Return an optimizer's Shards, if any, even through a wrapper that forwards attributes."""
    is_optimizer = isinstance(optimizer, torch.optim.Optimizer)
    return getattr(optimizer, SHARDS_ATTRIBUTE, None) if is_optimizer else None
