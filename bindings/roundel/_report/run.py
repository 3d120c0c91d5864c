"""Reads what the ranks have recorded, and aligns it by step so that they can be compared."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Split:
    """Seconds in each phase."""

    data: float = 0  # in a DataLoader
    other: float = 0
    compute: float = 0
    evaluation: float = 0  # in the model, without gradients
    waiting: float = 0
    communication: float = 0

    @property
    def outside(self) -> float:
        return self.data + self.other

    @property
    def model(self) -> float:
        return self.compute + self.evaluation

    @property
    def own(self) -> float:
        return self.outside + self.model

    @property
    def total(self) -> float:
        return self.own + self.waiting + self.communication

    @classmethod
    def sum(cls, splits: Iterable["Split"], divisor: float = 1) -> "Split":
        rows = [vars(split).values() for split in splits]
        return cls(*(sum(column) / divisor for column in zip(*rows, strict=True)))

    def with_communication(self, seconds: float) -> "Split":
        blocked = self.waiting + self.communication
        return replace(self, communication=seconds, waiting=blocked - seconds)


@dataclass(frozen=True)
class Row:
    """The totals of consecutive steps of one rank, and one of those steps as a random sample.

    The sample (`drawn`) is the step whose number has the lowest hash (`lot`). So all ranks draw the
    same step, and two rows can be merged without bias.
    """

    steps: int
    samples: int
    bytes: int
    seconds: Split
    lot: int
    drawn: Split

    @classmethod
    def merge(cls, rows: list["Row"]) -> "Row":
        winner = min(rows, key=lambda row: row.lot)
        return replace(
            winner,
            steps=sum(row.steps for row in rows),
            samples=sum(row.samples for row in rows),
            bytes=sum(row.bytes for row in rows),
            seconds=Split.sum(row.seconds for row in rows),
        )


@dataclass
class Rank:
    """One rank's record."""

    record: dict[str, Any]
    rows: list[Row] = field(default_factory=list)

    @property
    def number(self) -> int:
        return int(self.record["rank"])

    @property
    def name(self) -> str:
        return f"rank {self.number} on {self.record['host']}"

    @cached_property
    def whole(self) -> Row:
        return Row.merge(self.rows)

    @cached_property
    def mean(self) -> Split:
        return Split.sum([self.whole.seconds], self.whole.steps)

    @property
    def after_last_step(self) -> Split:
        return Split(**self.record["after_last_step"])

    def typical(self, phase: str) -> float:
        """A phase's median over the sampled steps, which a rare long step does not move."""
        return float(statistics.median(getattr(row.drawn, phase) for row in self.rows))

    def series(self, gauge: str) -> list[tuple[float, float]]:
        """Each reading, with the time at which it ended."""
        readings, points, time = self.record["readings"], [], 0.0
        for seconds, value in zip(readings["seconds"], readings[gauge], strict=True):
            time += seconds
            if value is not None:
                points.append((time, value))
        return points

    def gauge(self, gauge: str) -> float | None:
        """The time-weighted mean of a gauge's readings, or None if there are none."""
        readings = self.record["readings"]
        pairs = zip(readings[gauge], readings["seconds"], strict=True)
        known = [(value, seconds) for value, seconds in pairs if value is not None]
        return statistics.fmean(*zip(*known, strict=True)) if known else None


class Run:
    """A whole job's record. `ranks` has those that took steps, with rows for the same steps."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.size: int = data["size"]
        records = [record for record in data["ranks"] if record["rows"]["steps"]]
        width = max((record["rows"]["width"] for record in records), default=1)
        ranks = [Rank(record, _rows_of(record["rows"], width)) for record in records]
        _cut_to_common_steps(ranks)
        self.ranks = [rank for rank in ranks if rank.rows]
        if self.ranks:
            _count_excess_communication_as_waiting(self.ranks)

    @property
    def steps(self) -> int:
        return self.ranks[0].whole.steps if self.ranks else 0

    @cached_property
    def mean(self) -> Split:
        return Split.sum((rank.mean for rank in self.ranks), len(self.ranks))

    @property
    def sees_model(self) -> bool:
        return all(rank.record["sees_model"] for rank in self.ranks)

    @cached_property
    def least_in_model(self) -> float:
        """The seconds that a typical step spends in the model, on the fastest rank."""
        return min(rank.typical("model") for rank in self.ranks)

    @cached_property
    def waiting_for_input(self) -> float:
        """The part of the mean wait that is due to the last rank's time outside the model."""
        outside = own = 0.0
        for across in zip(*(rank.rows for rank in self.ranks), strict=True):
            steps = [row.drawn for row in across]
            last, mean = max(steps, key=lambda step: step.own), Split.sum(steps, len(steps))
            outside += last.outside - mean.outside
            own += last.own - mean.own
        return self.mean.waiting * min(max(outside / own, 0), 1) if own > 0 else 0

    @property
    def bytes_per_step(self) -> float:
        return max(rank.whole.bytes for rank in self.ranks) / self.steps

    @property
    def samples_per_step(self) -> float:
        return sum(rank.whole.samples for rank in self.ranks) / self.steps


def _rows_of(table: dict[str, Any], width: int) -> list[Row]:
    def splits(columns: dict[str, list[float]]) -> list[Split]:
        by_phase = (columns[phase.name] for phase in fields(Split))
        return [Split(*values) for values in zip(*by_phase, strict=True)]

    counts = table["steps"], table["samples"], table["bytes"]
    columns = *counts, splits(table["seconds"]), table["lot"], splits(table["drawn"])
    rows = [Row(*values) for values in zip(*columns, strict=True)]
    merged = width // table["width"]
    return [Row.merge(rows[at : at + merged]) for at in range(0, len(rows), merged)]


def _cut_to_common_steps(ranks: list[Rank]) -> None:
    """Keep the rows that all ranks have, since each saved its record at a different moment.

    A rank that stopped early is left out.
    """
    most = max((len(rank.rows) for rank in ranks), default=0)
    stayers = [rank for rank in ranks if len(rank.rows) >= most // 4]
    rows = zip(*(rank.rows for rank in stayers), strict=False)
    common = sum(len({row.steps for row in across}) == 1 for across in rows)
    for rank in ranks:
        rank.rows = rank.rows[:common] if len(rank.rows) >= most // 4 else []


def _count_excess_communication_as_waiting(ranks: list[Rank]) -> None:
    """Count as waiting any communication time beyond the least that a rank has.

    A transfer cannot end before the last rank has come, and that rank waits for nobody. So its time
    is the true cost of the transfer.
    """
    rows = list(zip(*(rank.rows for rank in ranks), strict=True))
    least = [min(across, key=lambda row: row.seconds.communication) for across in rows]
    least_drawn = [min(row.drawn.communication for row in across) for across in rows]
    # Within a row the ranks may take turns to be last, which only the drawn steps can show.
    drawn_of_least = sum(row.drawn.communication for row in least)
    factor = sum(least_drawn) / drawn_of_least if drawn_of_least > 0 else 1
    for rank in ranks:
        rank.rows = [
            replace(
                row,
                seconds=row.seconds.with_communication(factor * low.seconds.communication),
                drawn=row.drawn.with_communication(drawn),
            )
            for row, low, drawn in zip(rank.rows, least, least_drawn, strict=True)
        ]
