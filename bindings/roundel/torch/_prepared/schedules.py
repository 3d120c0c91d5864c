"""Refuses a learning-rate schedule that was sized from a loader before prepare() shortened it.

Stepped at each batch, it would stop at 1/N of its course. It cannot be stretched for the program,
since a schedule of a fixed number of steps may have the very same length, and is right as it is.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import math
import numbers
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel import _basics, _session
from roundel._session import Batch
from roundel.torch._instances import instances_of
from roundel.torch._training.agreement import rates_of

_UNKNOWN = math.inf  # for the length of a schedule that cannot be read
_COUNTERS = "optimizer", "last_epoch", "step_count"
_DEPTH = 8


def is_scheduler(value: object) -> bool:
    """PyTorch's, and those of timm and others, which have no common base."""
    has_optimizer = isinstance(getattr(value, "optimizer", None), Optimizer)
    return has_optimizer and callable(getattr(value, "step", None))


class ScheduleCheck:
    """Checks one optimizer's schedulers during the first pass over a prepared loader."""

    def __init__(self) -> None:
        self._prepared_at = _session.current.calls_of_prepare
        self._seen_at = math.inf  # the first call of prepare() at which it had a schedule
        self._schedulers: list[tuple[weakref.ref[Any], list[float]]] = []
        self._last: tuple[Batch, list[object]] | None = None
        self.is_settled = False

    def look(self, optimizer: Optimizer, passed: Sequence[Any]) -> None:
        """Record the optimizer's schedulers. Each prepare() calls it, with those it was given."""
        is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
        if self.is_settled or self._last is not None or self._schedulers or not is_scheduled:
            return
        own = [one for one in passed if one.optimizer is optimizer] or _search(optimizer)
        self._schedulers = [(weakref.ref(one), lengths_of(one)) for one in own]
        self._seen_at = _session.current.calls_of_prepare if own else math.inf

    def before_step(self, optimizer: Optimizer) -> None:
        if (batch := _session.current.batch) is None or not batch.loader.is_training:
            return
        share, last = batch.loader, self._last
        is_older = self._seen_at <= min(
            max(self._prepared_at, share.prepared_at), share.measured_at
        )
        if not is_older or not share.whole_length or (last and last[0][:2] != batch[:2]):
            self.is_settled = True
            return
        counts = [getattr(one(), "last_epoch", rates_of(optimizer)) for one, _ in self._schedulers]
        self._last = batch, counts
        if last is None or last[0] == batch:
            return
        epoch = share.whole_length / (batch.number - last[0].number)  # in steps, before prepare()
        for (one, lengths), before, now in zip(self._schedulers, last[1], counts, strict=True):
            if one() is not None and before != now and _has_whole_epochs(lengths, epoch):
                raise ValueError(
                    f"this {type(one()).__name__} is stepped at each batch, and its length may "
                    "have been computed from the original loader. prepare() has cut an epoch to "
                    f"1/{_basics.size()} of its steps, so the schedule would never reach its end. "
                    "Make the scheduler after prepare(), and compute its length from len() of the "
                    "loader that prepare() returns"
                )


def lengths_of(scheduler: Any) -> list[float]:
    """Return the candidates for a scheduler's total number of steps.

    Sums of two numbers are included, since it may store the warm-up and the rest separately.
    """
    own = sorted({*_numbers_in(scheduler, _DEPTH)})
    return [*own, *map(sum, itertools.combinations(own, 2))]


def _search(optimizer: Optimizer) -> list[Any]:
    """Find the schedulers of an optimizer, when the program has not passed them to prepare().

    Those of timm, and a program's own wrappers, can be found only by searching the heap.
    """
    holders = {id(one): one for one in gc.get_objects() if hasattr(type(one), "step")}
    holders |= {id(one): one for one in instances_of(LRScheduler)}  # which gc.freeze() cannot hide
    return [
        one
        for one in holders.values()
        if getattr(one, "__dict__", {}).get("optimizer") is optimizer
    ]


def _has_whole_epochs(lengths: list[float], epoch: float) -> bool:
    """Whether a length is a whole number of epochs, however the program rounded them."""
    if _UNKNOWN in lengths:
        return True
    epochs = {max(math.floor(epoch), 1), math.ceil(epoch), epoch}
    pairs = itertools.product(lengths, epochs)
    return any(abs(total - max(round(total / one), 1) * one) < 1 for total, one in pairs)


def _numbers_in(value: Any, depth: int, names: Sequence[str] = ()) -> Iterator[float]:
    """Yield the integers within `value` that could be counts of steps.

    `names` are the attributes that an enclosing function reads.
    """
    parts: Any = ()
    if isinstance(value, numbers.Real):
        number = float(value)
        yield from [number] * (number >= 2 and number.is_integer())
    elif inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # it uses a variable that is set after prepare()
            used, names = inspect.getclosurevars(value), value.__code__.co_names
            parts = [*used.nonlocals.values(), *used.globals.values(), value.__defaults__]
    elif isinstance(value, functools.partial):
        parts = [*value.args, *value.keywords.values()]
    elif isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple):
        parts = value
    elif is_scheduler(value):
        parts = [one for name, one in vars(value).items() if not name.endswith(_COUNTERS)]
    elif not (isinstance(value, str | ModuleType | type | None) or inspect.isroutine(value)):
        parts = [getattr(value, name) for name in names if hasattr(value, name)]
        yield from [_UNKNOWN] * (not parts)
    for part in parts if depth else ():
        yield from _numbers_in(part, depth - 1, names)
