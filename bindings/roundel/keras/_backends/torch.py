"""The Backend for Keras on PyTorch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

import roundel.torch as binding
from roundel import _core
from roundel._basics import Average
from roundel._compat.torch import never_compiled as as_written
from roundel._compiled import Call
from roundel._process_sets import ProcessSet
from roundel._reduction import Reduction, Tensors
from roundel._seed_generators import offset_of_rank
from roundel.keras._backends import F
from roundel.torch._framework import FRAMEWORK

__all__ = ["as_written", "binding"]


class _Torch(Tensors):
    """The Tensors of PyTorch, with allreduces into new tensors."""

    def is_tracing(self) -> bool:
        return False

    def zeros(self, variable: Any, is_sparse: bool) -> Any:
        return torch.zeros_like(variable.value)

    def placeholder(self) -> Any:
        return torch.zeros(0)

    def densify(self, gradient: Any) -> Any:
        return torch.as_tensor(gradient).to_dense()

    def allreduce(self, tensors: list[Any], call: Call) -> list[Any]:
        totals = [FRAMEWORK.empty_like(tensor) for tensor in tensors]
        sources = [FRAMEWORK.readable(tensor, False) for tensor in tensors]
        targets = [FRAMEWORK.writable(total, False) for total in totals]
        _core.start_call(call.text(), sources, outputs=targets).wait()
        return totals


class _InPlace(_Torch):
    """The same, with allreduces in place."""

    def allreduce(self, tensors: list[Any], call: Call) -> list[Any]:
        _core.start_call(call.text(), [FRAMEWORK.writable(one, False) for one in tensors]).wait()
        return tensors


TENSORS = _Torch()


def reduce(
    reduction: Reduction, gradients: list[Any], variables: list[Any], name: str
) -> list[Any]:
    """Reduce the gradients. `.grad` is averaged in place, as in DDP, which is safe to repeat."""
    pairs = zip(gradients, variables, strict=True)
    if reduction.options.op == Average and all(one is owner.value.grad for one, owner in pairs):
        reduction = dataclasses.replace(reduction, tensors=_InPlace())
    return reduction.reduce(gradients, variables, name)


def in_order(function: F) -> F:
    return function


def outside_trace(action: Callable[[], None], variables: list[Any]) -> None:
    action()


def check_traced(variables: list[Any], name: str, process_set: ProcessSet) -> None:
    """Variables have values here, so `outside_trace` can make them equal."""


@as_written
def separate_noise() -> None:
    # The CPU's generator reads only the low 32 bits. The high ones mark a seed as this rank's own.
    rank, seed = _core.placement().rank, torch.initial_seed()
    if rank != 0 and seed >> 32 != rank:
        torch.manual_seed(rank << 32 | (seed + offset_of_rank()) % 2**32)


def allreduce(tensor: Any, op: int, name: str, process_set: ProcessSet) -> Any:
    if tensor.is_meta:  # Keras is only finding shapes
        return tensor
    return binding.allreduce(tensor, op=op, name=name, process_set=process_set)
