"""Reduces the gradients that are sparse on some member.

A member that has no gradient cannot know that the others' are sparse. So the first time, zeros go
in the bucket as for any parameter, and the sparse parts follow once the status has named them. From
then on the bucket leaves that parameter out.
"""

from array import array
from collections.abc import Iterator, Mapping

import torch

from roundel import _core
from roundel._basics import Max, Min
from roundel._maximum import start_max
from roundel._process_sets import id_of
from roundel.torch._sparse import SparseAllreduce
from roundel.torch._training.plan import Plan
from roundel.torch._training.watch import watch_of


def reduce_sparse(
    plan: Plan, params: list[torch.Tensor], stand_ins: Mapping[torch.Tensor, torch.Tensor]
) -> Iterator[_core.Work]:
    """Run it after the buckets, waiting for what it yields.

    `stand_ins` have the buckets' totals for the gradients that did not go as they are.
    """
    options = plan.options
    if options.op in (Min, Max) and not options.sparse_as_dense:
        raise _core.CollectiveError("with op=Min or op=Max, sparse gradients need sparse_as_dense")
    name, set_id = f"{plan.name}.sparse", id_of(options.process_set)
    layouts = array("i", [number for param in params for number in _layout_of(param.grad)])
    yield start_max(layouts, name, set_id)
    dimensions = [max(count, 1) for count in layouts[::2]]

    reductions = {}
    for index, param in enumerate([] if options.sparse_as_dense else params):
        own = _sparse_part(param, dimensions[index], param in plan.sparse)
        address = f"{name}{index}", options.process_set
        reductions[param] = SparseAllreduce(own, options.op, address)
    for reduction in reductions.values():
        yield from reduction.works

    for param, sparse_dim, is_dense in zip(params, dimensions, layouts[1::2], strict=True):
        bucketed = stand_ins.get(param, param.grad)
        if options.sparse_as_dense:
            assert bucketed is not None
            param.grad = bucketed if is_dense else bucketed.to_sparse(sparse_dim)
            continue
        # Coalesced, since a GPU would add repeated rows in an order of its own on each rank.
        total = reductions[param]().coalesce()
        if is_dense:
            dense = (
                torch.zeros_like(param) if param in plan.sparse or bucketed is None else bucketed
            )
            total = dense.add_(total)
        param.grad = total
        watch_of(param).is_sparse = not is_dense
        (plan.sparse.discard if is_dense else plan.sparse.add)(param)


def _layout_of(gradient: torch.Tensor | None) -> tuple[int, int]:
    """How many of its dimensions are sparse, and whether it is dense."""
    if gradient is None:
        return 0, False
    return (gradient.sparse_dim(), False) if gradient.is_sparse else (0, True)


def _sparse_part(param: torch.Tensor, sparse_dim: int, takes_dense: bool) -> torch.Tensor:
    gradient = param.grad
    if gradient is None or not (gradient.is_sparse or takes_dense):
        indices = torch.empty(sparse_dim, 0, dtype=torch.int64, device=param.device)
        values = param.detach().new_empty(0, *param.shape[sparse_dim:])
        return torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
    if gradient.is_sparse and gradient.sparse_dim() == sparse_dim:
        return gradient.detach().coalesce()
    return gradient.detach().to_dense().to_sparse(sparse_dim)
