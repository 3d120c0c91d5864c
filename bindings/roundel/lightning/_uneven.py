"""Handles evaluation steps in which the ranks' batches differ in size, or some have none."""

import contextlib
import functools
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

import roundel.torch as hvd
from roundel._compat import lightning as compat
from roundel._compat.torchmetrics import forget_result
from roundel._maximum import start_max
from roundel.lightning._hooks import Hooks, evaluation_loops
from roundel.lightning._shares import NO_BATCH


class UnevenSteps:
    """A rank with no batch sits the step out: it calls no hook, but still learns what was logged.

    Attributes:
        is_in_one: Whether this rank is running a step that others sit out.
    """

    def __init__(self, trainer: Trainer, hooks: Hooks) -> None:
        self._trainer = trainer
        self.is_in_one = False
        for loop in *evaluation_loops(trainer), trainer.predict_loop:
            hooks.around(compat.step_of(loop), functools.partial(self._step, loop))

    def _step(
        self, loop: Any, step: Callable[..., None], batch: Any, index: int, loader: int, *rest: Any
    ) -> None:
        lacks = [part is NO_BATCH for part in _parts_of(batch) if part is not None]
        flags = array("b", [any(lacks), any(lacks) and not all(lacks)])
        start_max(flags, "the batches of a step", 0).wait()
        is_uneven, is_incomplete = flags
        if is_incomplete:
            raise ValueError(
                "in this step, a rank has a batch from only some loaders of the CombinedLoader. "
                'Evaluate the loaders one after another, with mode="sequential"'
            )
        if any(lacks):
            for metric in self._metrics():
                forget_result(metric)  # the others' update() has made them forget theirs
            compat.sit_out_step(loop, loader)
        else:
            with self._without_collectives() if is_uneven else contextlib.nullcontext():
                step(batch, index, loader, *rest)

    @contextlib.contextmanager
    def _without_collectives(self) -> Iterator[None]:
        before = [(one, one.dist_sync_on_step, one.dist_sync_fn) for one in self._metrics()]
        for metric, _, _ in before:
            metric.dist_sync_on_step, metric.dist_sync_fn = False, refuse_collective
        self.is_in_one = True
        try:
            yield
        finally:
            self.is_in_one = False
            for metric, on_step, gather in before:
                metric.dist_sync_on_step, metric.dist_sync_fn = on_step, gather

    def _metrics(self) -> list[Metric]:
        return [one for one in self._trainer.lightning_module.modules() if isinstance(one, Metric)]


def _parts_of(batch: Any) -> Iterator[Any]:
    """A CombinedLoader puts the batches of its loaders into lists, tuples and dicts."""
    if isinstance(batch, list | tuple | dict):
        for part in batch.values() if isinstance(batch, dict) else batch:
            yield from _parts_of(part)
    else:
        yield batch


@torch.no_grad()
def gather_rows(tensor: Tensor) -> Tensor:
    """Collective. The ranks' tensors stacked, or if their lengths differ, joined into one row."""
    try:
        lengths = hvd.allgather(torch.tensor([len(tensor)]), name="all_gather's lengths")
    except hvd.CollectiveError as error:
        if "deadlock" not in str(error):
            raise
        raise hvd.CollectiveError(
            f"{error}\nThe likely cause is a call of all_gather() for each batch, since the ranks "
            "can have different numbers of batches. Concatenate the tensors first, and gather "
            "once."
        ) from None
    joined: Tensor = hvd.allgather(tensor, name="all_gather")
    is_even = bool((lengths == len(tensor)).all())
    return joined.view(hvd.size(), *tensor.shape) if is_even else joined[None]


def refuse_collective(*_args: object, **_options: object) -> NoReturn:
    raise RuntimeError(
        "some ranks have run out of data and skip this step, so it cannot make a call that needs "
        "every rank, such as all_gather() or a metric's compute(). Keep the step's results, and "
        "make that call in on_validation_epoch_end(), on_test_epoch_end() or "
        "on_predict_epoch_end()"
    )
