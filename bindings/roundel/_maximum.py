"""The small allreduce by which ranks agree on flags and counts."""

from collections.abc import Sequence

from roundel import _core
from roundel._basics import Max


def start_max(
    values: object, name: str, set_id: int, labels: Sequence[str] | None = None
) -> _core.Work:
    """Start to replace each number in the array `values` by its maximum over the process set.

    Call `wait()` on the result at once, since the coordinator thread is not woken for it. A rank
    that has joined is left out.
    """
    return _core.allreduce([values], Max, name, set_id, labels=labels)
