"""Throughput and efficiency for each setting of `roundel scale`, and the one to choose."""

import re
from dataclasses import dataclass
from typing import Any

from roundel._report.findings import diagnose
from roundel._report.run import Run

# More ranks or a larger batch must earn their cost.
_LEAST_EFFICIENCY = 0.7
_WORTHWHILE_GAIN = 1.05
_BATCH_SIZE = re.compile(
    r"(^|[-_.])(batch[-_]?size|batch|bs|bsz)$|batch[-_]?size|^b$", re.IGNORECASE
)
_OF_ALL_RANKS = re.compile("global|total", re.IGNORECASE)


@dataclass
class Point:
    """One setting that `roundel scale` has tried, and its measurements."""

    ranks: int
    parameters: dict[str, str]
    outcome: str  # "measured", or why not
    log: str
    step_seconds: float | None = None
    samples_per_step: float | None = None  # on all ranks together
    throughput: float | None = None
    efficiency: float | None = None
    cpus: int | None = None  # of all ranks, unless they use GPUs
    verdict: str = ""


@dataclass
class Scaling:
    """All the points, and the best of them."""

    points: list[Point]
    unit: str
    batch_name: str | None
    assumption: str  # about the samples in a step, if they were not counted
    fastest: Point | None
    recommended: Point | None


def compare(settings: list[dict[str, Any]]) -> Scaling:
    names = [name for name, _ in settings[0]["parameters"]] if settings else []
    batch_name = next(filter(_BATCH_SIZE.search, names), None)
    points = [_point_of(setting) for setting in settings]
    measured = [point for point in points if point.step_seconds]
    assumption = _fall_back_on_batch_flag(measured, batch_name) if batch_name else ""
    knows_samples = all(point.samples_per_step for point in measured)
    for point in measured:
        amount = point.samples_per_step if knows_samples else point.ranks
        point.throughput = (amount or 0) / (point.step_seconds or 1)
    efficient = []
    for point in measured:
        alike = [other for other in measured if other.parameters == point.parameters]
        base = min(alike, key=lambda other: other.ranks)
        point.efficiency = (_speed(point) / point.ranks) / (_speed(base) / base.ranks)
        # Ranks that divide the same CPUs cost nothing more, and cannot each be as fast as one.
        if point.efficiency >= _LEAST_EFFICIENCY or (point.cpus and point.cpus == base.cpus):
            efficient.append(point)
    best = max(map(_speed, efficient), default=0)
    as_good = [point for point in efficient if _speed(point) * _WORTHWHILE_GAIN >= best]
    return Scaling(
        points,
        "samples/s" if knows_samples else "batches/s",
        batch_name,
        assumption,
        max(measured, key=_speed, default=None),
        min(as_good, key=lambda p: (p.ranks, p.samples_per_step or 0, -_speed(p)), default=None),
    )


def _speed(point: Point) -> float:
    return point.throughput or 0


def _point_of(setting: dict[str, Any]) -> Point:
    point = Point(setting["ranks"], dict(setting["parameters"]), setting["outcome"], setting["log"])
    if point.outcome != "measured":
        return point
    run = Run(setting["report"])
    if not run.steps:
        point.outcome = "no steps"
        return point
    point.step_seconds, point.samples_per_step = run.mean.total, run.samples_per_step
    point.verdict = diagnose(run)[0].kind
    records = [rank.record for rank in run.ranks]
    if not any(record["gpu"] for record in records):
        point.cpus = len({(record["host"], cpu) for record in records for cpu in record["cpus"]})
    return point


def _fall_back_on_batch_flag(points: list[Point], batch_name: str) -> str:
    """Take the samples per step from the batch-size flag if the count is missing or implausible.

    The count is the first dimension of the model's input, which may be a sequence length instead.
    Returns a sentence that states the assumption, or "" if none was made.
    """
    sizes = [point.parameters[batch_name] for point in points]
    seen = {(point.ranks, point.samples_per_step) for point in points}
    ignores_flag = len(set(sizes)) > 1 and len(seen) == len({point.ranks for point in points})
    is_unknown = not all(point.samples_per_step for point in points)
    if not (ignores_flag or is_unknown) or not all(map(str.isdecimal, sizes)):
        return ""
    is_shared = _OF_ALL_RANKS.search(batch_name) is not None
    for point, size in zip(points, sizes, strict=True):
        point.samples_per_step = int(size) * (1 if is_shared else point.ranks)
    whose = "all ranks together" if is_shared else "each rank"
    return (
        f"The samples could not be counted, so {batch_name} is assumed to be the batch size of "
        f"{whose}."
    )
