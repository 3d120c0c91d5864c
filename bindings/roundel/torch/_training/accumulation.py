"""The backward passes that have run no round, and what the program does to their gradients."""

from typing import NamedTuple

import torch

from roundel._callers import warn
from roundel.torch._training import agreement
from roundel.torch._training.parameters import WatchedParameters
from roundel.torch._training.snapshots import Change, MeasuredSnapshot


class Progress(NamedTuple):
    """How far an optimizer has got towards its next step."""

    passes: int  # since the last round
    is_pending: bool  # whether it has gradients that no step has used
    are_totals: bool  # whether those have been reduced


class Accumulation:
    """It belongs to a Reducer, and shares its threading rule."""

    def __init__(self, parameters: WatchedParameters, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step
        self.passes = 0
        self.is_suspended = False  # by no_sync()
        self.was_dropped = False  # whether the program has cleared one since the last round
        self._parameters = parameters
        self._after_pass: MeasuredSnapshot | None = None  # from the last pass, if it ran no round
        self._trainable: list[torch.Tensor] = []  # in that pass
        self._growth = 1.0  # by which the program has scaled the gradients between passes
        self._rounds_since_restore: int | None = None  # until a step, if that was part-way

    def pass_reduces(self) -> bool:
        # A restored loop may have lost its own count, and then may clip and step after any pass.
        is_due = self.passes + 1 >= self.passes_per_step or bool(self._rounds_since_restore)
        return is_due and not self.is_suspended

    def go_on_from(self, passes: int) -> None:
        """Take the count from a checkpoint."""
        self.passes = passes
        self._rounds_since_restore = 0 if 0 < passes < self.passes_per_step else None

    def end_with_round(self) -> None:
        self.passes, self._after_pass = 0, None
        if self._rounds_since_restore is not None:
            self._rounds_since_restore += 1

    def restart_count(self, *_optimizer: object) -> None:
        self.passes = 0

    def add_pass(self) -> None:
        self.passes += 1
        self._trainable = self._parameters.plan().params
        self._after_pass = MeasuredSnapshot(self._parameters.all)

    def is_part_way(self) -> bool:
        return self._after_pass is not None

    def has_gradients(self) -> bool:
        return self._after_pass is not None and not self._after_pass.is_dropped()

    def keep_frozen(self) -> None:
        """A parameter that was frozen part-way still has its gradient reduced."""
        if self._after_pass is not None:
            self._parameters.set_owed(set(self._trainable))

    def resume(self, first: torch.Tensor) -> None:
        """Note what the program has done since the last pass. This one has changed only `first`."""
        snapshot = self._after_pass
        if snapshot is None:
            return
        is_dropped = snapshot.is_dropped()
        snapshot.forget(first)
        if not is_dropped and snapshot.change() is not Change.NONE:
            growth = agreement.growth_of_unreduced(snapshot, self._parameters.plan())
            self._growth *= growth
            is_dropped = growth == 0
        if is_dropped:
            self.passes, self._growth, self.was_dropped = 0, 1.0, True

    def release(self) -> None:
        """Stop watching the gradients, which a round is about to change."""
        self._after_pass = None

    def accept_changes(self) -> None:
        """For a program that asks for the reduction, and so knows that they were its own."""
        self._after_pass, self._growth = None, 1.0

    def close(self) -> float:
        """Return by how much the program has scaled unreduced gradients since the last step."""
        if (self._rounds_since_restore or 0) > 1:
            warn(
                "the run was resumed part-way through an accumulation, and its first step has had "
                "more than backward_passes_per_step passes. enumerate(loader) starts at 0 again; "
                "to step where an unbroken run does, count the batches in a checkpoint's entry."
            )
        self._rounds_since_restore = None
        snapshot, growth = self._after_pass, self._growth
        self._after_pass, self._growth = None, 1.0
        if snapshot is None:
            return growth
        return growth * agreement.growth_of_unreduced(snapshot, self._parameters.plan())
