"""Makes a gradient that is a total already count once, when it is reduced again.

A program may call backward again, or step again, without clearing gradients. Every member then
starts from the same total. An average leaves that as it is, except for the share of members that
send zeros, which is put back afterwards: those that have joined, and those that wait in step() and
may have clipped theirs. A sum would multiply it, so all members but the first take it out before
they send, and put it back if the first has sent zeros.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from roundel._basics import Average, Sum
from roundel._compat.torch import version_of
from roundel._process_sets import ProcessSet, group_rank_in


@dataclass
class _Total:
    gradient: "weakref.ref[torch.Tensor]"
    # Until a step has used the total, changes to it (clipping) are taken to be the same on every
    # rank. After that, a change means that the program has written a new gradient into it.
    version_at_step: int | None = None
    copy: torch.Tensor | None = None

    def is_in(self, gradient: torch.Tensor) -> bool:
        return self.gradient() is gradient and self.version_at_step in (None, version_of(gradient))


# By parameter and not by optimizer, because optimizers may share one. They last as long as the
# parameters do, across shutdown() too.
_totals = WeakIdKeyDictionary()
_copies = WeakIdKeyDictionary()  # of totals that have been added to, or sent again


class Carry:
    """Its methods are for while it is active, which costs a copy of each total that is added to."""

    def __init__(self, op: int, process_set: ProcessSet) -> None:
        self._op = op
        self.can_yield = op in (Average, Sum)
        self._takes_out = op == Sum and group_rank_in(process_set) != 0
        self.is_active = self._takes_out

    def note_step(self, param: torch.Tensor) -> None:
        total = _totals.get(param)
        if total is not None and param.grad is not None:
            total.version_at_step = version_of(param.grad)

    def before_accumulation(self, param: torch.Tensor) -> None:
        # Only a copy for now: the hook also runs for autograd.grad(), which accumulates nothing.
        total, gradient = _totals.get(param), param.grad
        if gradient is None:
            _copies.pop(param, None)
        if total is not None:
            total.copy = None
            # What the program wrote over a total on every rank must be taken out too.
            if gradient is not None and (
                total.gradient() is gradient if self._takes_out else total.is_in(gradient)
            ):
                total.copy = gradient.detach().clone()

    def after_accumulation(self, param: torch.Tensor) -> None:
        total = _totals.pop(param, None)
        if total is not None and total.copy is not None and param.grad is not None:
            _copies[param] = total.copy
            if self._takes_out:
                _add(param.grad, total.copy, -1)

    def before_sending(self, param: torch.Tensor) -> None:
        """For a parameter that no backward pass has touched since its total was made."""
        total, gradient = _totals.pop(param, None), param.grad
        if gradient is None:
            _copies.pop(param, None)
        elif total is not None and total.is_in(gradient):
            _copies[param] = gradient.detach().clone()
            if self._takes_out:
                with torch.no_grad():
                    gradient.zero_()

    def lost_share(self, sent_zeros: Sequence[int]) -> float:
        """How much of an earlier total a reduction lacks, given a flag for each member."""
        if self._op == Sum:
            return sent_zeros[0]
        return sum(sent_zeros) / len(sent_zeros) if self._op == Average else 0.0

    def after_round(self, params: list[torch.Tensor], lost_share: float) -> None:
        for param in params:
            copy = _copies.pop(param, None)
            if param.grad is not None:
                if copy is not None and lost_share:
                    _add(param.grad, copy, lost_share)
                _totals[param] = _Total(weakref.ref(param.grad))


def _add(gradient: torch.Tensor, term: torch.Tensor, factor: float) -> None:
    with torch.no_grad():  # and not detach(), which for a sparse tensor makes one of its own
        gradient.add_(term, alpha=factor)
