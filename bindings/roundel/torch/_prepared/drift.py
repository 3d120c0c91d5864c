"""Detects weights that diverge between ranks outside any DistributedOptimizer.

The program may reduce those gradients itself, or through DDP. So only the outcome is checked: a
checksum of the weights must be the same on all ranks.
"""

import math
import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from roundel import _callers, _core, _session
from roundel._naming import digest
from roundel._objects import blocks_of
from roundel._process_sets import global_process_set
from roundel.torch._training.options import params_of
from roundel.torch._training.replica import Replica, is_check_step

_IF_MEANT = "If each rank is meant to train weights of its own, set ROUNDEL_REPLICA_CHECK_STEPS=0."


class UpdateCheck:
    """Detects a prepared model that is updated between backward passes without an optimizer."""

    def __init__(self, model: nn.Module, before_pass: Callable[[], None]) -> None:
        self._model = weakref.ref(model)
        self._before_pass = before_pass
        self._names = _session.current.names  # a new session has others, and ends this check
        self._period = _core.replica_check_steps()
        self._passes = 0
        self._before: tuple[list[weakref.ref[torch.Tensor]], torch.Tensor, list[int]] | None = None

    def note_pass(self) -> None:
        """Called by autograd, at the first of the parameters that a backward pass reaches."""
        if self._names is not _session.current.names:
            return
        self._before_pass()
        self._passes += 1
        if self._before is not None:
            self._compare(*self._before)
        if is_check_step(self._passes, self._period) and (model := self._model()) is not None:
            params = [param for param in model.parameters() if _can_sum(param)]
            self._before = list(map(weakref.ref, params)), _checksums(params), _steps_of(params)

    def _compare(
        self, known: list[weakref.ref[torch.Tensor]], sums: torch.Tensor, steps: list[int]
    ) -> None:
        self._before = None
        params = [param for one in known if (param := one()) is not None]
        if len(params) < len(known):
            return
        idle = [at for at, count in enumerate(_steps_of(params)) if count == steps[at]]
        now = _checksums([params[at] for at in idle])
        if idle and not torch.equal(now, sums[idle].to(now.device)) and _ranks_differ(now):
            raise _core.CollectiveError(
                "a prepared model's weights are being updated by hand, or in a backward hook, with "
                "gradients that have not been reduced, and the ranks have drifted apart. Update "
                "them after backward(), with an optimizer that you have passed to prepare(). "
                f"{_IF_MEANT}"
            )


class CopyCheck:
    """Checks an optimizer that has no prepared parameters, as for a deep copy of a model.

    It may diverge while it works on a single batch, as in an adversarial attack or meta-learning.
    """

    def __init__(self) -> None:
        self._period = _core.replica_check_steps()
        self._place: object = None
        self._batches = 0  # that it has stepped with

    def before_step(self, optimizer: Optimizer) -> None:
        session, before = _session.current, self._place
        self._place = session.batch or session.reductions
        params = params_of(optimizer)
        # Outside a loop over a prepared loader, any step of a model may be with another batch.
        is_free = session.batch is None and any(isinstance(one, nn.Parameter) for one in params)
        if self._place == before and not is_free:
            return
        self._batches += 1
        if self._batches == 1 or not is_check_step(self._batches - 1, self._period):
            return
        do_differ = _ranks_differ(_checksums(list(filter(_can_sum, params))))
        if do_differ is None:
            self._period = 0
        elif do_differ:
            raise _core.CollectiveError(
                f"this {type(optimizer).__name__} steps with gradients that have not been reduced, "
                "and the ranks' weights have drifted apart. Pass it to prepare(), together with "
                "its model. A deep copy of a prepared model, or a model that was loaded again, "
                f"needs its own call of prepare(). {_IF_MEANT}"
            )


def _ranks_differ(sums: torch.Tensor) -> bool | None:
    """Whether the ranks' checksums differ, or None if the other ranks never reach this check.

    That happens when one rank trains alone, and it then leaves an allgather in flight. The name
    includes the program's line, so that this allgather cannot match a check in another loop.
    """
    name = (
        f"a checksum at {_callers.locate()[0]}, after prepare() {_session.current.calls_of_prepare}"
    )
    every = _gather_if_all_come(sums.flatten().tolist(), name)
    if every is None:
        return None
    if all(len(one) == len(every[0]) and not any(map(_differ, one, every[0])) for one in every):
        return False
    # A rank that was alone here earlier has left its checksums in flight. It will not confirm.
    return None if _gather_if_all_come([], f"{name}, {digest(every)}") is None else True


def _gather_if_all_come(values: list[float], name: str) -> list[list[float]] | None:
    try:
        work = _core.allgather(pickle.dumps(values), name, 0)
        if not work.wait_or_defer(_core.Defer.WHEN_ALL_BLOCKED):
            return None
    except (_core.CollectiveError, ValueError):  # the latter for a name that is still in flight
        return None
    return [pickle.loads(block) for block in blocks_of(work) if block]


def _differ(one: float, other: float) -> bool:
    """Hosts with other CPUs may round the same update in other ways."""
    return math.isfinite(one + other) and not math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-7)


def _can_sum(param: torch.Tensor) -> bool:
    is_plain = type(param.data) is torch.Tensor and param.layout is torch.strided
    return is_plain and param.requires_grad


def _checksums(params: Sequence[torch.Tensor]) -> torch.Tensor:
    """For each, the sum of its positive elements and that of its negative ones."""
    rows = []
    for param in params:
        real = torch.view_as_real(param.data) if param.is_complex() else param.data
        sums = [part.sum(dtype=torch.float64) for part in (real.clamp(min=0), real.clamp(max=0))]
        rows.append(torch.stack(sums).to(params[0].device))
    return torch.stack(rows) if rows else torch.empty(0)


def _steps_of(params: Sequence[torch.Tensor]) -> list[int]:
    """How many steps the distributed optimizers of each have taken."""
    steps: Counter[int] = Counter()
    for replica in Replica.all_in(global_process_set):
        steps.update(dict.fromkeys(map(id, replica.parameters.all), replica.steps))
    return [steps[id(param)] for param in params]
