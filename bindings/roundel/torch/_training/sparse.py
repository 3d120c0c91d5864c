"""Reduces the gradients that are sparse on some member.

A member that has no gradient cannot know that the others' are sparse. So the first time, zeros go
in the bucket as for any parameter, and the sparse parts follow once the vote has named them. From
then on the bucket leaves that parameter out.
"""

from array import array
from collections.abc import Iterator

import torch

from roundel import _core
from roundel._basics import Max, Min
from roundel._maximum import start_max
from roundel._process_sets import id_of
from roundel.torch._sparse import SparseAllreduce
from roundel.torch._training.options import Options
from roundel.torch._training.watch import Watch


def reduce_sparse(watches: list[Watch], optimizer: str, options: Options) -> Iterator[_core.Work]:
    """Reduce the sparse gradients, after the dense buckets. The caller waits for each Work."""
    if options.op in (Min, Max) and not options.sparse_as_dense:
        raise _core.CollectiveError(
            "with op=Min or op=Max, sparse gradients need sparse_as_dense=True. Pass that to "
            "DistributedOptimizer"
        )
    name, set_id = f"{optimizer}.sparse", id_of(options.process_set)
    layouts = array("i", [number for watch in watches for number in _layout_of(watch.param.grad)])
    yield start_max(layouts, name, set_id)
    dimensions = [max(count, 1) for count in layouts[::2]]

    reductions = {}
    for index, watch in enumerate([] if options.sparse_as_dense else watches):
        own = _sparse_part(watch.param, dimensions[index], watch.is_sparse)
        address = f"{name}{index}", options.process_set
        reductions[watch] = SparseAllreduce(own, options.op, address)
    for reduction in reductions.values():
        yield from reduction.works

    for watch, sparse_dim, is_dense in zip(watches, dimensions, layouts[1::2], strict=True):
        param = watch.param
        bucketed = param.grad if watch.stand_in is None else watch.stand_in
        if options.sparse_as_dense:
            param.grad = bucketed if is_dense else bucketed.to_sparse(sparse_dim)
            continue
        # Coalesced, since a GPU would add repeated rows in an order of its own on each rank.
        total = reductions[watch]().coalesce()
        # coalesce() left it in the runtime's memory, which cannot be resized
        if len(total.values()) < 2:
            total = total.clone()
        if is_dense:
            total = (torch.zeros_like(param) if watch.is_sparse else bucketed).add_(total)
        param.grad, watch.is_sparse = total, not is_dense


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
