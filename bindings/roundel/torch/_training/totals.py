"""The gradients that a round has left, and what the program does to them before it steps."""

import torch

from roundel._core import CollectiveError
from roundel.torch._training.parameters import WatchedParameters
from roundel.torch._training.round import StepReport
from roundel.torch._training.snapshots import Change, Snapshot


class Totals:
    """It belongs to a Reducer, and shares its threading rule."""

    def __init__(self, parameters: WatchedParameters) -> None:
        self.snapshot: Snapshot | None = None  # from the last round, until a step or a new gradient
        self.were_dropped = False  # whether the program has cleared them without a step
        self._parameters = parameters
        self._carry = parameters.carry
        self._has_missed_some = False  # they were added to before the carry was active

    def note(self, params: list[torch.Tensor], lost_share: float) -> None:
        """Call it when the gradients of `params` have become the same on every member."""
        has_missed_some, self._has_missed_some = self._has_missed_some, False
        if lost_share:
            if has_missed_some:
                raise CollectiveError(
                    "another rank ran fewer backward passes than this one, in the first "
                    "accumulation that this optimizer has seen, and its share of them is lost; "
                    "accumulate with backward_passes_per_step or no_sync()"
                )
            self._parameters.follow_totals()
        if self._carry.is_active:
            self._carry.after_round(params, lost_share)
        self.snapshot = Snapshot(self._parameters.all)

    def forget(self) -> None:
        self.snapshot = None

    def are_final(self) -> bool:
        return self.snapshot is not None and self.snapshot.change() is Change.NONE

    def before_accumulation(self) -> None:
        if self.snapshot is not None:
            self._follow(self.snapshot.survivors())

    def enter_pass(self, first: torch.Tensor) -> None:
        """Call it when a pass has accumulated into `first`, and into nothing else."""
        if self.snapshot is None:
            return
        self.were_dropped = self.snapshot.is_dropped()
        if not self._carry.is_active and (survivors := self.snapshot.survivors()):
            self._follow([param for param in survivors if param is not first])
            self._has_missed_some = first in set(survivors)

    def report(self, ignores_changes: bool, trusts_replaced: bool, grown: bool) -> StepReport:
        if self.snapshot is None:
            return StepReport(True, False, False, grown, False)
        can_yield = self._carry.can_yield
        change = Change.NONE if ignores_changes else self.snapshot.change()
        if change is Change.NONE:
            return StepReport(False, False, False, grown, can_yield)
        replaced = change is Change.REPLACED and not trusts_replaced
        yields = can_yield and not replaced and bool(self.snapshot.survivors())
        # A closer look at gradients on a GPU would wait for it in every step that clips.
        return StepReport(False, replaced, self._parameters.plan().is_on_cpu, grown, yields)

    def _follow(self, params: list[torch.Tensor]) -> None:
        """Call it when gradients that are totals are about to be added to."""
        if params:
            self._parameters.follow_totals()
            self._carry.after_round(params, 0)
