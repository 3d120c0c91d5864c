"""Sees to it that every rank has the same weights."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from roundel import _core
from roundel._basics import Max
from roundel._callers import warn
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, global_process_set, id_of, members_of
from roundel.torch._data.forgotten import SamplerCheck
from roundel.torch._framework import FRAMEWORK
from roundel.torch._state import NamedTensors, broadcast_named
from roundel.torch._training.buckets import plan_buckets
from roundel.torch._training.buffers import buffers as prepared_buffers
from roundel.torch._training.optimizer_state import broadcast_state_of
from roundel.torch._training.parameters import Parameters
from roundel.torch._training.reducer import Reducer

_ROUNDINGS = 64  # about four times what 256 steps gather at random

# It lasts as long as the optimizers do, so that join() finds those kept across shutdown().
_replicas: list["weakref.ref[Replica]"] = []  # oldest first


@dataclass(frozen=True, order=True)
class _Difference:
    is_mended: bool  # first, so that the others sort ahead
    place: int
    rank: int
    label: str
    root: int
    gap: float

    def __str__(self) -> str:
        return (
            f"'{self.label}' on rank {self.rank} differs from rank {self.root}'s by up to "
            f"{self.gap:.3g}"
        )


def check_replicas(
    model: torch.nn.Module, *, buffers: bool = False, process_set: ProcessSet = global_process_set
) -> None:
    """Raise CollectiveError, naming the first that differs, unless all ranks have equal weights.

    Every rank calls it. With `buffers`, it goes on to those, such as batch norm's statistics.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    named = [*model.named_parameters(), *(model.named_buffers() if buffers else ())]
    difference = _compare(named, "check_replicas", process_set, lambda *_: False)
    if difference is not None:
        raise _core.CollectiveError(f"the ranks' models are not the same: {difference}")


class Replica:
    """This rank's copy of what one optimizer trains."""

    def __init__(self, parameters: Parameters, reducer: Reducer | None) -> None:
        self.reducer = reducer  # None with Adasum
        self._has_warned = False
        self.parameters = parameters
        self.steps = 0
        self._known_equal: list[torch.Tensor] | None = None
        self._check_steps = _core.replica_check_steps()
        self._sampler_check: SamplerCheck | None = SamplerCheck(
            parameters.all, parameters.options.process_set
        )
        _replicas.append(weakref.ref(self, _replicas.remove))

    @staticmethod
    def all_in(process_set: ProcessSet) -> list["Replica"]:
        """Newest first."""
        return [
            replica
            for reference in _replicas[::-1]
            if (replica := reference()) is not None
            and replica.parameters.is_alive()
            and replica.parameters.options.process_set.process_set_id == id_of(process_set)
        ]

    def copy_from(self, root: int) -> None:
        """Collective: take that rank's weights, optimizer state and options."""
        parameters, process_set = self.parameters, self.parameters.options.process_set
        parameters.name()  # this is the surest moment to fix it
        broadcast_named(parameters.named(), root, "DistributedOptimizer", id_of(process_set))
        broadcast_state_of(parameters.optimizer(), parameters.all, root, process_set)
        self._known_equal = parameters.all

    def before_step(self) -> None:
        if self._known_equal is self.parameters.all:
            return
        difference = self._compare(lambda *_: True)
        self._known_equal = self.parameters.all
        if difference is not None:
            for param in self.parameters.all:
                param.grad = None  # which came from the old weights
            warn(
                f"the ranks have different weights ('{difference.label}' is the first that "
                f"differs), so all now take those of rank {difference.root}. Gradients "
                "from the old ones are dropped. Pass root_rank= to DistributedOptimizer, or "
                "call broadcast_parameters(model.state_dict(), root_rank=0) before training."
            )

    def after_step(self) -> None:
        self.steps = steps = self.steps + 1
        if self._sampler_check is not None and self._sampler_check.after_step(steps):
            self._sampler_check = None
        if self.parameters.options.process_set.process_set_id == 0 and is_check_step(steps, 256):
            prepared_buffers().refresh()
        if self.is_check_step(steps):
            self.refuse_drift(f"after step {steps}")

    def checks_for_drift(self) -> bool:
        return self._check_steps != 0

    def is_check_step(self, step: int) -> bool:
        return is_check_step(step, self._check_steps)

    def refuse_drift(self, when: str) -> None:
        """Collective."""
        difference = self._compare(_is_rounding)
        if difference is not None and difference.is_mended and not self._has_warned:
            self._has_warned = True
            warn(
                f"{when}, {difference}. That is as little as hosts with other CPUs or "
                f"thread counts cause, so all take rank {difference.root}'s, now and from now on."
            )
        if difference is not None and not difference.is_mended:
            raise _core.CollectiveError(
                f"the ranks' weights have drifted apart: {when}, {difference}. "
                "Something acts on the weights, the gradients or the optimizer differently on each "
                "rank: a checkpoint that only one rank loaded (follow it with "
                "broadcast_parameters and broadcast_optimizer_state), other options, random "
                "noise (draw it in hvd.same_randomness()), a GradScaler with another scale, or an "
                "embedding with max_norm. If that is meant, set ROUNDEL_REPLICA_CHECK_STEPS=0."
            )

    def _compare(self, mends: Callable[[torch.Tensor, float], bool]) -> _Difference | None:
        parameters = self.parameters
        name, process_set = f"{parameters.name()}.weights", parameters.options.process_set
        return _compare(parameters.named(), name, process_set, mends)


def is_check_step(step: int, period: int) -> bool:
    """Steps 1, 2, 4 and so on, when most mistakes show, and then evenly."""
    return period != 0 and not (step & (step - 1) if step < period else step % period)


def _is_rounding(weight: torch.Tensor, gap: float) -> bool:
    """Hosts with other CPUs or thread counts round a gradient's norm, say, in other ways."""
    if not (weight.is_floating_point() or weight.is_complex()):
        return False
    # In a half type, a whole update can be as small as a rounding.
    eps = min(torch.finfo(weight.dtype).eps, torch.finfo(torch.float32).eps)
    return gap <= _ROUNDINGS * eps * float(weight.abs().max())


def _compare(
    named: NamedTensors,
    name: str,
    process_set: ProcessSet,
    mends: Callable[[torch.Tensor, float], bool],
) -> _Difference | None:
    """Return the first difference from the lowest member at work, alike on all.

    A tensor takes that member's values if `mends(those values, gap)` says so.
    """
    set_id, rank = id_of(process_set), _core.placement().rank
    roll_call = _core.allreduce([], Max, name, set_id)
    roll_call.wait()
    root = min(set(members_of(process_set)) - set(roll_call.absent_ranks()))
    place_of = {tensor: place for place, (_, tensor) in enumerate(named)}
    found = []
    # A bucket at a time, so that the copies take little memory.
    for bucket in plan_buckets(named, _core.bucket_size()):
        own = [tensor.detach() for tensor in bucket.params]
        copies = own if rank == root else [torch.empty_like(tensor) for tensor in own]
        exported = [FRAMEWORK.writable(tensor, False) for tensor in copies]
        _core.broadcast(exported, root, name, set_id, labels=bucket.labels).wait()
        for label, tensor, roots in zip(bucket.labels, bucket.params, copies, strict=True):
            gap = 0.0 if rank == root else _gap(tensor.detach(), roots)
            is_mended = gap != 0 and mends(roots, gap)
            if is_mended:
                tensor.detach().copy_(roots)
            if gap != 0:
                found.append(_Difference(is_mended, place_of[tensor], rank, label, root, gap))
    firsts = allgather_object(min(found, default=None), name, process_set)
    return min(filter(None, firsts), default=None)


def _gap(one: torch.Tensor, other: torch.Tensor) -> float:
    """The largest difference. NaN equals NaN, and is infinitely far from a number."""
    if torch.equal(one, other):
        return 0.0
    differs = (one != other) & ~(one.isnan() & other.isnan())
    wide = torch.promote_types(one.dtype, torch.float64)
    gaps = (one[differs].to(wide) - other[differs].to(wide)).abs().nan_to_num(math.inf, math.inf)
    return float(gaps.max()) if len(gaps) else 0.0
