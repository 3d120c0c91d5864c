"""Raises before a step that would differ between ranks, or from that of a single process.

The vote that the ranks cast in each gradient sync flags which checks are needed, so they cost
nothing in a normal step.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from roundel import _core, _session
from roundel._core import CollectiveError
from roundel._objects import allgather_object
from roundel._process_sets import members_of
from roundel.torch._data.in_step import SKIP_FIX
from roundel.torch._training.norms import Scaling, norms_of, total_of
from roundel.torch._training.parameters import Parameters


def check(
    checks: _core.StepChecks,
    parameters: Parameters,
    reduced: list[torch.Tensor],
    scaling: Scaling | None,
) -> None:
    """Run the checks that the vote has flagged. It is collective.

    `reduced` are the parameters whose gradients are reduced in this step.
    """
    if checks.batches_differ:
        _check_batches(parameters)
    if checks.has_reduced or checks.leader is not None:
        _check_overflow(parameters)
    if checks.changed_totals:
        _check_reduced_gradients(reduced, parameters)
    if checks.changed_unreduced and not _have_all_divided(checks, scaling, parameters):
        _check_unreduced_gradients(checks.growth, parameters)
    if checks.rates_differ:
        _check_rates(parameters)


def rates_of(optimizer: torch.optim.Optimizer) -> tuple[float, ...]:
    return tuple(
        [
            rate if type(rate := group.get("lr")) is float else _as_number(rate)
            for group in optimizer.param_groups
        ]
    )


def _as_number(rate: Any) -> float:
    # Reading a rate that is a GPU tensor would block. The check of the weights covers that case.
    return 0.0 if rate is None or getattr(rate, "is_cuda", False) else float(rate)


def _check_rates(parameters: Parameters) -> None:
    def agree(one: list[float], other: list[float]) -> bool:
        return len(one) == len(other) and all(map(math.isclose, one, other))

    rates = list(rates_of(parameters.optimizer()))
    if words := _disagreement(_gather(rates, parameters), agree, "has {}"):
        raise CollectiveError(
            "the ranks have different learning rates, so their weights would drift apart: "
            f"{words}. Step every scheduler equally often on every rank. Give ReduceLROnPlateau a "
            "value that is the same on all ranks, such as hvd.allreduce(loss). After loading a "
            "checkpoint on one rank, call broadcast_optimizer_state()."
        )


def _check_batches(parameters: Parameters) -> None:
    batch = _session.current.batch
    place = batch and f"batch {batch.number} of pass {batch.epoch + 1} over {batch.loader.name}"
    words = _disagreement(_gather(place, parameters), operator.eq, "is at {}")
    raise CollectiveError(
        "the ranks are at different places in the data, so this step would combine batches that "
        f"belong to different steps: {words}. A rank has probably skipped a batch, for example "
        f"with `continue`. {SKIP_FIX}. If the loop picks a loader at random, make that choice "
        "inside `with hvd.same_randomness():`."
    )


def _check_reduced_gradients(reduced: list[torch.Tensor], parameters: Parameters) -> None:
    """Raise if the ranks have changed their reduced gradients in different ways."""
    norms = _gather(total_of(norms_of(reduced)), parameters)
    if words := _disagreement(norms, _closeness(parameters), "has a norm of {:.6g}"):
        raise CollectiveError(
            "the gradients were changed after backward() in a way that differs between ranks, so "
            f"their weights would drift apart: {words}. Gradients are already reduced when "
            "backward() returns. Apply a rank's own scale factor to its loss instead, and base "
            "decisions on values that are the same on all ranks. To average the changed gradients "
            "again, call optimizer.synchronize() before step()."
        )


def _check_overflow(parameters: Parameters) -> None:
    """Raise if a GradScaler found an overflow in unreduced gradients on only some ranks.

    The scaler passes that finding to a fused optimizer, as its `found_inf` attribute.
    """
    verdict = vars(parameters.optimizer()).get("found_inf")
    if verdict is not None and len(set(_gather(bool(verdict), parameters).values())) > 1:
        raise CollectiveError(
            "a GradScaler found an overflow on some ranks only. With a GradScaler, run the same "
            "number of passes on every rank, and call optimizer.synchronize() before the scaler's "
            "step() where an accumulation may be incomplete."
        )


def _have_all_divided(
    checks: _core.StepChecks, scaling: Scaling | None, parameters: Parameters
) -> bool:
    """Whether every rank with gradients has only divided them by an integer, such as a count.

    Clipping can also produce an integer factor by chance. But clipping either leaves some rank's
    gradients unchanged, or gives all ranks the same norm, which tells the two apart.
    """
    reports = _gather((checks.is_last_change_only, scaling), parameters).values()
    scalings = [one for _, one in reports if one is not None]
    are_close = _closeness(parameters, 2e-5)
    return (
        all(is_only for is_only, _ in reports)
        and all(one.is_by_count() for one in scalings)
        and not all(are_close(one.norm, scalings[0].norm) for one in scalings)
    )


def _check_unreduced_gradients(growth: float, parameters: Parameters) -> None:
    """Raise unless all ranks have scaled their unreduced gradients by the same factor.

    Only such a change commutes with the reduction.
    """
    growths = dict.fromkeys(members_of(parameters.options.process_set), 1.0)
    growths |= _gather(growth, parameters)
    if not all(map(math.isfinite, growths.values())) or _disagreement(
        growths, _closeness(parameters), ""
    ):
        raise CollectiveError(
            "the gradients were clipped or changed part-way through an accumulation, before they "
            "had been reduced, so this step would differ from that of a single process. Call "
            "optimizer.synchronize() before you change them, and call step() inside `with "
            "optimizer.skip_synchronize():`. Or accumulate without no_sync() and without "
            "backward_passes_per_step."
        )


def _gather(value: Any, parameters: Parameters) -> dict[int, Any]:
    """Return each rank's value, leaving out the ranks that have called join()."""
    process_set = parameters.options.process_set
    values = allgather_object(value, f"{parameters.name()}.check", process_set)
    pairs = zip(members_of(process_set), values, strict=True)
    return {rank: one for rank, one in pairs if one is not None}


def _disagreement(values: dict[int, Any], agree: Callable[[Any, Any], bool], form: str) -> str:
    """Describe the first two ranks whose values disagree, or return an empty string."""
    (first_rank, first), *others = values.items()
    for rank, value in others:
        if not agree(first, value):
            return f"rank {first_rank} {form.format(first)}, and rank {rank} {form.format(value)}"
    return ""


def _closeness(parameters: Parameters, least: float = 1e-4) -> Callable[[float, float], bool]:
    """Return a comparison for norms, with a tolerance for hosts that round differently."""
    dtypes = {param.dtype for param in parameters.all if param.requires_grad}
    tolerance = max([least, *(2 * torch.finfo(dtype).eps for dtype in dtypes)])

    def are_close(one: float, other: float) -> bool:
        both_overflow = not (math.isfinite(one) or math.isfinite(other))
        return both_overflow or math.isclose(one, other, rel_tol=tolerance)

    return are_close
