"""Keeps `op=Sum` from counting a gradient that is already a total once for every rank.

A program may call backward again, or step again, without clearing gradients. Every rank then starts
from the same total. Averaging leaves that as it is, but a sum would multiply it, so all members
but the first take it out before they send.
"""

import weakref
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from roundel._basics import Sum
from roundel._process_sets import ProcessSet


@dataclass
class _Total:
    gradient: "weakref.ref[torch.Tensor]"
    # Until a step has used the total, changes to it (clipping) are taken to be the same on every
    # rank. After that, a change means that the program has written a new gradient into it.
    version_at_step: int | None = None
    copy: torch.Tensor | None = None


# By parameter and not by optimizer, because optimizers may share one.
_totals = WeakIdKeyDictionary()


def applies(op: int, process_set: ProcessSet) -> bool:
    return op == Sum and process_set.rank() != 0


def note_total(param: torch.Tensor) -> None:
    if param.grad is not None:
        _totals[param] = _Total(weakref.ref(param.grad))


def note_step(param: torch.Tensor) -> None:
    total = _totals.get(param)
    if total is not None and param.grad is not None:
        total.version_at_step = param.grad._version


def before_accumulation(param: torch.Tensor) -> None:
    # Only a copy for now: the hook also runs for autograd.grad(), which accumulates nothing.
    total = _totals.get(param)
    if total is not None:
        gradient = param.grad
        total.copy = None
        if gradient is not None and total.gradient() is gradient:
            total.copy = gradient.detach().clone()


def after_accumulation(param: torch.Tensor) -> None:
    total = _totals.pop(param, None)
    if total is not None and total.copy is not None and param.grad is not None:
        param.grad.detach().sub_(total.copy)


def before_sending(param: torch.Tensor) -> None:
    """For a parameter that no backward pass has touched since its total was made."""
    total = _totals.pop(param, None)
    gradient = param.grad
    if total is None or gradient is None or total.gradient() is not gradient:
        return
    if total.version_at_step in (None, gradient._version):
        gradient.detach().zero_()
