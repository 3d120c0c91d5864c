"""Compares the ranks before a sharded update, which would hide differences by mixing weights."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from roundel import _session
from roundel._compat.torch import version_of
from roundel._core import CollectiveError
from roundel._objects import allgather_object
from roundel._process_sets import members_of
from roundel.torch._sharding.shards import Shards
from roundel.torch._training.replica import Replica

_Plain = bool | int | float | str | None


class DriftCheck:
    """Compares the ranks' weights, options and state. It is for the thread that calls step()."""

    def __init__(self, replica: Replica, shards: Shards) -> None:
        self._replica = replica
        self._parameters = replica.parameters
        self._shards = shards
        self._writes_so_far = 0
        self._usual_writes = 0  # between two updates, as by a loop that clamps its weights

    def has_cause(self) -> bool:
        """Whether this rank asks for a comparison before this step.

        It does on the periodic checks, after an unusual number of writes to the weights, as from
        loading them, and when a parameter gets its first gradient.
        """
        writes = self._count_writes() - self._writes_so_far
        is_unusual = writes not in (0, self._usual_writes)
        self._usual_writes = writes
        can_read = _session.current.captured_steps is None
        return (
            can_read
            and self._replica.checks_for_drift()
            and (
                is_unusual
                or self._replica.is_check_step(self._replica.steps + 1)
                or any(param.grad is not None for param in self._shards.unowned())
            )
        )

    def note_update(self) -> None:
        self._writes_so_far = self._count_writes()

    def compare(self) -> None:
        """Raise if the ranks differ. It is collective."""
        self._replica.refuse_drift(f"before step {self._replica.steps + 1}")
        process_set = self._parameters.options.process_set
        name = f"{self._parameters.name()}.outline"
        outlines = allgather_object(dict(self._outline()), name, process_set)
        (root, first), *others = zip(members_of(process_set), outlines, strict=True)
        for rank, other in others:
            for what in first | other:
                if not _agree(first.get(what), other.get(what)):
                    raise CollectiveError(
                        f"with shard=True every rank must have the same optimizer, but {what} is "
                        f"{first.get(what)} on rank {root} and {other.get(what)} on rank {rank}. "
                        "Set options and load state on every rank, or call "
                        "broadcast_optimizer_state() afterwards"
                    )

    def _count_writes(self) -> int:
        return sum(map(version_of, self._parameters.all))

    def _outline(self) -> Iterator[tuple[str, _Plain]]:
        """The options, and the state that has no owner yet."""
        optimizer, unowned = self._parameters.optimizer(), set(self._shards.unowned())
        for number, group in enumerate(optimizer.param_groups):
            for key, value in group.items():
                if key not in ("params", "param_names"):
                    yield from _summaries(f"'{key}' of group {number}", value)
        for label, param in self._parameters.named():
            if param in unowned:
                for key, value in optimizer.state.get(param, {}).items():
                    yield from _summaries(f"'{key}' of '{label}'", value)


def _summaries(what: str, value: Any) -> Iterator[tuple[str, _Plain]]:
    if isinstance(value, torch.Tensor):
        yield f"the magnitude of {what}", float(value.detach().abs().double().sum())
    elif isinstance(value, tuple | list):
        for index, part in enumerate(value):
            yield from _summaries(f"item {index} of {what}", part)
    elif isinstance(value, _Plain):
        yield what, value


def _agree(one: _Plain, other: _Plain) -> bool:
    if isinstance(one, float) and isinstance(other, float):  # hosts may round them in other ways
        return math.isclose(one, other, rel_tol=1e-6) or (math.isnan(one) and math.isnan(other))
    return one == other
