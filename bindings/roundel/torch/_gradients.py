"""Autograd support for the collectives: their backward rules, and their in-place writes.

A gradient is the derivative of the sum of all ranks' losses. The backward pass itself calls unnamed
collectives, so every rank must run it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel import _core
from roundel._calls import Address, Arithmetic, Calls, Framework
from roundel._compat.torch import base_of, increment_versions, never_compiled
from roundel._derivatives import check_differentiable, op_for_copies, reducescatter_factor
from roundel._messages import Messages
from roundel._process_sets import ProcessSet, group_rank_in, members_of

# Maps the gradients of a call's outputs, keyed by their indices, to those of its inputs.
Rule = Callable[[dict[int, Tensor]], Sequence[Tensor]]

_REMEDY = "detach() its input"


class DifferentiableCalls(Calls[Tensor]):
    """The collectives, recorded for autograd when an input requires a gradient."""

    def __init__(self, framework: Framework[Tensor], follows_horovod: bool = False) -> None:
        """With `follows_horovod`, the gradients are Horovod's and not the true derivatives."""
        super().__init__(framework)
        self._follows_horovod = follows_horovod
        self._over_copies = op_for_copies(follows_horovod), 1.0, 1.0

    @never_compiled
    def allreduce(
        self,
        tensors: Sequence[Tensor],
        arithmetic: Arithmetic,
        address: Address,
        is_compressed: bool,
    ) -> list[Tensor]:
        outputs = Calls.allreduce(self, tensors, arithmetic, address, is_compressed)
        if not _is_recorded(tensors):
            return outputs
        rule = self._allreduce_rule(arithmetic, address[1], is_compressed)
        return _attach(rule, tensors, outputs)

    @never_compiled
    def note_allreduce_in_place(
        self, tensors: Sequence[Tensor], arithmetic: Arithmetic, process_set: ProcessSet
    ) -> None:
        increment_versions(tensors)
        for tensor in tensors:
            if tensor.requires_grad and self._extends_history_of(tensor):
                _Overwritten.apply(tensor, self._allreduce_rule(arithmetic, process_set, False))

    def _allreduce_rule(
        self, arithmetic: Arithmetic, process_set: ProcessSet, is_compressed: bool
    ) -> Rule:
        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            if not self._follows_horovod:
                check_differentiable("allreduce", arithmetic[0], _REMEDY)
            incoming = list(gradients.values())
            return self.allreduce(incoming, arithmetic, (None, process_set), is_compressed)

        return rule

    @never_compiled
    def broadcast(self, tensor: Tensor, root_rank: int, address: Address) -> Tensor:
        output = Calls.broadcast(self, tensor, root_rank, address)
        if not _is_recorded([tensor]):
            return output
        return _attach(self._broadcast_rule(root_rank, address[1]), [tensor], [output])[0]

    @never_compiled
    def note_broadcast_in_place(
        self, tensor: Tensor, root_rank: int, process_set: ProcessSet
    ) -> None:
        increment_versions((tensor,))
        if tensor.requires_grad and self._extends_history_of(tensor):
            _Overwritten.apply(tensor, self._broadcast_rule(root_rank, process_set))

    def _broadcast_rule(self, root_rank: int, process_set: ProcessSet) -> Rule:
        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            (total,) = self.allreduce([gradients[0]], self._over_copies, (None, process_set), False)
            is_root = torch.tensor(_core.placement().rank == root_rank)
            return [total.where(is_root, 0)]  # fresh zeros would disconnect the graph

        return rule

    def _extends_history_of(self, tensor: Tensor) -> bool:
        """Whether to record an in-place write. Horovod does not, and its programs rely on that."""
        return _has_history(tensor) and not self._follows_horovod

    @never_compiled
    def allgather(self, tensors: Sequence[Tensor], address: Address) -> list[Tensor]:
        if not _is_recorded(tensors):
            return Calls.allgather(self, tensors, address)
        return self.allgather_and_count(tensors, address)[0]

    @never_compiled
    def allgather_and_count(
        self, tensors: Sequence[Tensor], address: Address
    ) -> tuple[list[Tensor], list[list[int]]]:
        outputs, counts = Calls.allgather_and_count(self, tensors, address)
        if not _is_recorded(tensors):
            return outputs, counts

        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            incoming = list(gradients.values())
            totals = self.allreduce(incoming, self._over_copies, _unnamed(address), False)
            own = group_rank_in(address[1])
            pairs = zip(gradients, totals, strict=True)
            return [total.split(counts[index])[own] for index, total in pairs]

        return _attach(rule, tensors, outputs), counts

    @never_compiled
    def alltoall(
        self, tensor: Tensor, splits: list[int] | None, address: Address
    ) -> tuple[Tensor, list[int]]:
        output, counts = Calls.alltoall(self, tensor, splits, address)
        if not _is_recorded([tensor]):
            return output, counts
        rows = len(tensor)

        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            back = self.alltoall(gradients[0], counts, _unnamed(address))[0]
            unsent = back.new_zeros(rows - len(back), *back.shape[1:])
            return [torch.cat([back, unsent]) if len(unsent) else back]

        return _attach(rule, [tensor], [output])[0], counts

    @never_compiled
    def reducescatter(
        self,
        tensors: Sequence[Tensor],
        arithmetic: Arithmetic,
        address: Address,
        is_compressed: bool,
    ) -> list[Tensor]:
        outputs = Calls.reducescatter(self, tensors, arithmetic, address, is_compressed)
        if not _is_recorded(tensors):
            return outputs
        rows = list(map(len, tensors))

        def rule(gradients: dict[int, Tensor]) -> list[Tensor]:
            op, before, after = arithmetic
            check_differentiable("reducescatter", op, _REMEDY)
            size = len(members_of(address[1]))
            factor = before * after * reducescatter_factor(op, size, self._follows_horovod)
            scaled = [gradient * factor for gradient in gradients.values()]
            wholes, counts = self.allgather_and_count(scaled, _unnamed(address))
            pairs = zip(gradients, wholes, counts, strict=True)
            return [_with_joined_rows(whole, rows[index], came) for index, whole, came in pairs]

        return _attach(rule, tensors, outputs)


class NotedMessages(Messages[Tensor]):
    """Send and receive, which carry values and no gradient."""

    def before_receiving_into(self, tensor: Tensor) -> None:
        if tensor.requires_grad and _has_history(tensor):
            raise ValueError(
                "cannot receive into the result of a recorded computation, because autograd would "
                "propagate its gradient as if the tensor had not been overwritten. Receive into a "
                "new tensor, and call requires_grad_() on that"
            )
        increment_versions((tensor,))


def _has_history(tensor: Tensor) -> bool:
    """Whether a write in place becomes a step of the tensor's graph, as with `mul_()`.

    A leaf, such as a parameter, or a view of one, just gets a new value.
    """
    base = base_of(tensor)
    return torch.is_grad_enabled() and not (tensor if base is None else base).is_leaf


def _is_recorded(inputs: Sequence[Tensor]) -> bool:
    for tensor in inputs:
        if getattr(tensor, "requires_grad", False):  # a non-tensor is refused later
            return torch.is_grad_enabled()
    return False


def _unnamed(address: Address) -> Address:
    return None, address[1]


def _with_joined_rows(gathered: Tensor, rows: int, came: list[int]) -> Tensor:
    """Put zeros where the shares of ranks that have joined belong."""
    if len(gathered) == rows:
        return gathered
    shares = gathered.new_zeros(rows, *gathered.shape[1:]).tensor_split(len(came))
    pairs = zip(gathered.split(came), shares, strict=True)
    return torch.cat([share if len(share) else zeros for share, zeros in pairs])


def _attach(rule: Rule, inputs: Sequence[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Connect the outputs of a finished collective to its inputs in the autograd graph."""
    # Choose by dtype, on which ranks agree, and not by requires_grad, on which they need not.
    indices = [
        index
        for index, tensor in enumerate(inputs)
        if tensor.is_floating_point() or tensor.is_complex()
    ]
    results = {index: outputs[index].detach() for index in indices}
    attached = _Finished.apply(rule, results, *(inputs[index] for index in indices))
    for index, output in zip(indices, attached, strict=True):
        outputs[index] = output
    return outputs


class _Finished(torch.autograd.Function):
    """The graph's node for a collective that has already run."""

    @staticmethod
    def forward(
        ctx: Any, rule: Rule, results: dict[int, Tensor], *_inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rule, ctx.indices = rule, list(results)
        return tuple(results.values())

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(dict(zip(ctx.indices, gradients, strict=True)))


class _Overwritten(torch.autograd.Function):
    """The graph's node for a collective that writes over its input."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rule: Rule) -> Tensor:
        ctx.rule = rule
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.rule({0: gradient})[0], None
