"""Gradients of the collectives that wait and return new tensors.

The rules are Horovod's, and not all are the adjoint: see docs/collectives.md. A backward pass makes
unnamed collectives, so every member must run it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel import _core
from roundel._basics import Average, Sum
from roundel._calls import Address, Arithmetic, Calls
from roundel._process_sets import members_of, place_in
from roundel.torch._compile import not_compiled

# From the gradients of a group's outputs, by their places in it, to those of its inputs.
Rule = Callable[[dict[int, Tensor]], Sequence[Tensor]]

_AVERAGE = Average, 1.0, 1.0


class DifferentiableCalls(Calls[Tensor]):
    @not_compiled
    def allreduce(
        self,
        tensors: Sequence[Tensor],
        arithmetic: Arithmetic,
        address: Address,
        is_compressed: bool,
    ) -> list[Tensor]:
        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            group = list(gradients.values())
            return self.allreduce(group, arithmetic, _unnamed(address), is_compressed)

        outputs = super().allreduce(tensors, arithmetic, address, is_compressed)
        return _attach(rule, tensors, outputs)

    @not_compiled
    def broadcast(self, tensor: Tensor, root_rank: int, address: Address) -> Tensor:
        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            (mean,) = self.allreduce([gradients[0]], _AVERAGE, _unnamed(address), False)
            is_root = torch.tensor(_core.placement().rank == root_rank)
            return [mean.where(is_root, 0)]  # and not new zeros, which would cut the graph

        return _attach(rule, [tensor], [super().broadcast(tensor, root_rank, address)])[0]

    @not_compiled
    def allgather(
        self, tensors: Sequence[Tensor], address: Address
    ) -> tuple[list[Tensor], list[list[int]]]:
        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            means = self.allreduce(list(gradients.values()), _AVERAGE, _unnamed(address), False)
            own = place_in(address.process_set)
            pairs = zip(gradients, means, strict=True)
            return [mean.split(counts[index])[own] for index, mean in pairs]

        outputs, counts = super().allgather(tensors, address)
        return _attach(rule, tensors, outputs), counts

    @not_compiled
    def alltoall(
        self, tensor: Tensor, splits: list[int] | None, address: Address
    ) -> tuple[Tensor, list[int]]:
        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            back = self.alltoall(gradients[0], counts, _unnamed(address))[0]
            unsent = back.new_zeros(rows - len(back), *back.shape[1:])
            return [torch.cat([back, unsent]) if len(unsent) else back]

        output, counts = super().alltoall(tensor, splits, address)
        rows = len(tensor)
        return _attach(rule, [tensor], [output])[0], counts

    @not_compiled
    def reducescatter(
        self,
        tensors: Sequence[Tensor],
        arithmetic: Arithmetic,
        address: Address,
        is_compressed: bool,
    ) -> list[Tensor]:
        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            op, before, after = arithmetic
            if op not in (Average, Sum):
                raise NotImplementedError("reducescatter has a gradient for Average and Sum only")
            factor = before * after * (len(members_of(address.process_set)) if op == Sum else 1)
            scaled = [gradient * factor for gradient in gradients.values()]
            wholes, counts = self.allgather(scaled, _unnamed(address))
            pairs = zip(gradients, wholes, counts, strict=True)
            return [_with_joined_rows(whole, rows[index], came) for index, whole, came in pairs]

        outputs = super().reducescatter(tensors, arithmetic, address, is_compressed)
        rows = list(map(len, tensors))
        return _attach(rule, tensors, outputs)


def _unnamed(address: Address) -> Address:
    return Address(None, address.process_set)


def _with_joined_rows(gathered: Tensor, rows: int, came: list[int]) -> Tensor:
    """Put zeros where the shares of members that have joined belong."""
    if len(gathered) == rows:
        return gathered
    shares = gathered.new_zeros(rows, *gathered.shape[1:]).tensor_split(len(came))
    pairs = zip(gathered.split(came), shares, strict=True)
    return torch.cat([share if len(share) else zeros for share, zeros in pairs])


def _attach(rule: Rule, inputs: Sequence[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    if not any(tensor.requires_grad for tensor in inputs) or not torch.is_grad_enabled():
        return outputs
    # By dtype, on which ranks agree, and not by requires_grad, on which they need not.
    places = [
        place
        for place, tensor in enumerate(inputs)
        if tensor.is_floating_point() or tensor.is_complex()
    ]
    results = {place: outputs[place].detach() for place in places}
    attached = _Finished.apply(rule, results, *(inputs[place] for place in places))
    for place, output in zip(places, attached, strict=True):
        outputs[place] = output
    return outputs


class _Finished(torch.autograd.Function):
    """The graph's node for a collective that has already run."""

    @staticmethod
    def forward(
        ctx: Any, rule: Rule, results: dict[int, Tensor], *_inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rule, ctx.places = rule, list(results)
        return tuple(results.values())

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(dict(zip(ctx.places, gradients, strict=True)))
