"""Which samples a rank gets: arithmetic, with no communication.

A unit is a sample, or a whole batch where those cannot be taken apart. A round is the units of one
step on all ranks, which is the batch that one process would have with N times the batch size.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_FOR_EVALUATION = ". If it is for evaluation, prepare it with evaluation=True"


@dataclass(frozen=True)
class Dealer:
    """In training all ranks take the same steps. In evaluation each unit is dealt exactly once."""

    rank: int
    size: int
    batch_size: int  # in units
    is_training: bool
    drops_last: bool = False  # whether training drops an incomplete last round
    is_contiguous: bool = False

    @property
    def round_size(self) -> int:
        return self.size * self.batch_size

    def deal(self, units: Iterable[T]) -> Iterator[list[T]]:
        """This rank's batches."""
        if self.is_contiguous:
            batches = list(chunks(units, self.batch_size))
            run = self._run_of(len(batches))
            yield from batches[run.start : run.stop]
            return
        for this_round in chunks(units, self.round_size):
            if share := self.share_of(this_round):
                yield share

    def steps(self, count: int) -> int:
        """The length of `deal()` for that many units."""
        if self.is_contiguous:
            return len(self._run_of(-(-count // self.batch_size)))
        rounds, left = divmod(count, self.round_size)
        return rounds + bool(self.share_of(range(left)))

    def share_of(self, this_round: Sequence[T]) -> list[T]:
        count = len(this_round)
        if not self.is_training:
            return [this_round[at] for at in self._even_part(count)]
        if self.drops_last and count < self.round_size:
            return []
        each = -(-count // self.size)
        return [this_round[at % count] for at in range(self.rank * each, (self.rank + 1) * each)]

    def check_enough(self, count: int, unit: str, advice: str = _FOR_EVALUATION) -> None:
        if count == 0:
            raise ValueError(
                "the loader is empty: its data set gives no batch. Check that the data was found, "
                "and that drop_last=True does not drop the only batch"
            )
        if self.is_training and count < self.size:
            raise ValueError(
                f"the loader has {count} {unit} for {self.size} ranks, and each needs one to "
                f"train; use fewer ranks{advice}"
            )
        is_short = self.is_contiguous and count <= self.round_size - self.batch_size
        if self.is_training and (is_short or self.steps(count) == 0):
            raise ValueError(
                f"the loader has {count} {unit}, too few to give {self.size} ranks a batch of "
                f"{self.batch_size} each; use a smaller batch size, or fewer ranks"
            )

    def _run_of(self, batches: int) -> range:
        """Return this rank's contiguous range of batches.

        In training, ranges overlap instead of wrapping around, so that each stays unbroken.
        """
        if not self.is_training:
            return self._even_part(batches)
        if self.drops_last:
            each = batches // self.size
            return range(self.rank * each, (self.rank + 1) * each)
        each = -(-batches // self.size)
        start = self.rank * (batches - each) // max(self.size - 1, 1)
        return range(start, start + each)

    def _even_part(self, count: int) -> range:
        each, extra = divmod(count, self.size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk
