"""Keeps ranks whose loaders differ in length at the same number of batches."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from roundel import _core
from roundel._basics import Sum

SKIP_FIX = (
    "Drop bad samples in the data set, or skip on all ranks at once, as with "
    "`if hvd.allreduce(torch.tensor(is_bad), op=hvd.Max): continue`"
)

_END = object()


@contextlib.contextmanager
def naming_a_skip() -> Iterator[None]:
    """Add a hint about `continue` to a deadlock in one of a loader's own collectives."""
    try:
        yield
    except _core.CollectiveError as error:
        if "deadlock" not in str(error).lower():
            raise
        raise _core.CollectiveError(
            f"{error}\nThis rank asked for its next batch. If it skipped the last with `continue`, "
            f"the others still wait for that step. {SKIP_FIX}."
        ) from None


def in_step(
    start: Callable[[], Iterator[Any]], drops_last: bool, name: str, may_be_spent: bool
) -> Iterator[Any]:
    """Yield as many batches on each rank as the longest has, or with `drops_last` the shortest.

    `may_be_spent` is for a loader that restores its own position, which may be at its end.
    """

    def count_ranks(*flags: bool) -> list[int]:
        counts = np.array(flags, np.int32)
        with naming_a_skip():
            _core.allreduce([counts], Sum, f"the next batch of {name}", process_set=0).wait()
        return list(map(int, counts))

    def batches(source: Iterator[Any]) -> Iterator[Any]:
        size, has_ended = _core.placement().size, False
        for step in itertools.count():
            batch = next(source, _END)
            has_ended = has_ended or batch is _END
            ended, lacking = count_ranks(has_ended, batch is _END)
            if step == 0 and ended and not may_be_spent:
                raise ValueError(
                    f"the loader is empty on {ended} of {size} ranks, and each needs a batch to "
                    "train. Use fewer ranks, or divide the data more evenly"
                )
            if ended == size or (ended and drops_last):
                return
            if lacking:
                if batch is _END:
                    source = start()
                    batch = next(source, _END)
                if any(count_ranks(batch is _END)):  # its data can be read only once
                    return
            yield batch

    return batches(start())
