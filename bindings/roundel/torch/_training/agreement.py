"""Raises before a step that would not be the same on every rank, or not one process's.

The status of a round says when there is cause for a closer look, so these cost nothing otherwise.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from roundel import _session
from roundel._basics import Sum
from roundel._core import CollectiveError
from roundel._objects import allgather_object
from roundel.torch._data.in_step import SKIP_FIX
from roundel.torch._training.give_way import SCALER_FIX
from roundel.torch._training.plan import Plan
from roundel.torch._training.snapshots import Change, MeasuredSnapshot, norm_of

_MOST_COUNTED = 256  # beyond that, too many numbers are nearly whole


def rates_of(optimizer: torch.optim.Optimizer) -> tuple[float, ...]:
    return tuple(
        [
            rate if type(rate := group.get("lr")) is float else _as_number(rate)
            for group in optimizer.param_groups
        ]
    )


def _as_number(rate: Any) -> float:
    # Reading one from a GPU would wait for it. The comparison of the weights covers those.
    return 0.0 if rate is None or getattr(rate, "is_cuda", False) else float(rate)


def check_rates(rates: tuple[float, ...], plan: Plan) -> None:
    def agree(one: list[float], other: list[float]) -> bool:
        return len(one) == len(other) and all(map(math.isclose, one, other))

    if words := _disagreement(_gather(list(rates), plan), agree, "has {}"):
        raise CollectiveError(
            "the ranks have different learning rates, so their weights would drift apart: "
            f"{words}. Step every scheduler equally often on every rank, give ReduceLROnPlateau a "
            "value that all share, such as hvd.allreduce(loss), and after loading a checkpoint on "
            "one rank call broadcast_optimizer_state()."
        )


def check_batches(plan: Plan) -> None:
    batch = _session.current.batch
    place = batch and f"batch {batch.number} of pass {batch.epoch + 1} over {batch.loader.name}"
    raise CollectiveError(
        "the ranks are at different places in the data, so this step would pair one's batch with "
        f"another's last: {_disagreement(_gather(place, plan), operator.eq, 'is at {}')}. A rank "
        f"has skipped a batch, as with `continue`. {SKIP_FIX}. If the loop picks a loader at "
        "random, draw in hvd.same_randomness()."
    )


def check_reduced_gradients(plan: Plan) -> None:
    """Call it when a member has changed gradients that were the same everywhere."""
    norms = _gather(norm_of(plan.params), plan)
    if words := _disagreement(norms, _closeness(plan), "has a norm of {:.6g}"):
        raise CollectiveError(
            "the gradients were changed after backward() in a way that differs between ranks, so "
            f"their weights would drift apart: {words}. They are reduced by then: put a rank's own "
            "factors into its loss, and take decisions on values that all share. To average what "
            "each rank has made of them, call optimizer.synchronize() before step()."
        )


def growth_of_unreduced(snapshot: MeasuredSnapshot, plan: Plan) -> float:
    """By how much the program has scaled gradients that it may have taken for final.

    A division by a count or by a loss scale is no clipping, and is right on each rank by itself.
    """
    growth = snapshot.growth()
    if growth == 0:
        return growth
    count, power_of_two = round(1 / growth), 2.0 ** round(math.log2(growth))
    plain = [1 / count] * (1 < count <= _MOST_COUNTED) + [power_of_two] * (power_of_two != 1)
    if any(math.isclose(growth, factor, rel_tol=1e-5) for factor in plain):
        return 1.0
    # Clipping that leaves every term alone would leave their mean alone too, but not their sum.
    return math.inf if plan.options.op == Sum and snapshot.change() is not Change.NONE else growth


def check_overflow(optimizer: torch.optim.Optimizer, plan: Plan) -> None:
    """A fused optimizer gets a GradScaler's verdict, here on gradients that were not yet final."""
    verdict = vars(optimizer).get("found_inf")
    if verdict is not None and len(set(_gather(bool(verdict), plan).values())) > 1:
        raise CollectiveError(f"a GradScaler found an overflow on some ranks only. {SCALER_FIX}.")


def check_unreduced_gradients(growth: float, plan: Plan) -> None:
    """A factor that all share can come before the reduction. Anything else cannot."""
    growths = dict.fromkeys(plan.ranks, 1.0) | _gather(growth, plan)
    if not all(map(math.isfinite, growths.values())) or _disagreement(
        growths, _closeness(plan), ""
    ):
        raise CollectiveError(
            "the gradients were clipped or changed part-way through an accumulation, when each "
            "rank had only its own, so the step would not be that of one process. Call "
            "optimizer.synchronize() before changing them and step() in "
            "optimizer.skip_synchronize(), or accumulate with neither no_sync() nor "
            "backward_passes_per_step."
        )


def _gather(value: Any, plan: Plan) -> dict[int, Any]:
    """By rank, from the members that have not joined."""
    values = allgather_object(value, f"{plan.name}.check", plan.options.process_set)
    return {rank: one for rank, one in zip(plan.ranks, values, strict=True) if one is not None}


def _disagreement(values: dict[int, Any], agree: Callable[[Any, Any], bool], form: str) -> str:
    (first_rank, first), *others = values.items()
    for rank, value in others:
        if not agree(first, value):
            return f"rank {first_rank} {form.format(first)}, and rank {rank} {form.format(value)}"
    return ""


def _closeness(plan: Plan) -> Callable[[float, float], bool]:
    """For norms, which hosts may round in different ways."""
    dtypes = {param.dtype for param in plan.params}
    tolerance = max([1e-4, *(2 * torch.finfo(dtype).eps for dtype in dtypes)])

    def are_close(one: float, other: float) -> bool:
        both_overflow = not (math.isfinite(one) or math.isfinite(other))
        return both_overflow or math.isclose(one, other, rel_tol=tolerance)

    return are_close
