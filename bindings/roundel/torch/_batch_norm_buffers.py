"""Makes batch norm's running statistics the same on all ranks."""

import torch

from roundel._basics import Max, Sum
from roundel._calls import Calls
from roundel._collectives import Collectives
from roundel._compat.torch import NormBase
from roundel._process_sets import ProcessSet, global_process_set, members_of
from roundel.torch._framework import FRAMEWORK

_collectives = Collectives(Calls(FRAMEWORK))


@torch.no_grad()
def average_batch_norm(
    model: torch.nn.Module, *, process_set: ProcessSet = global_process_set
) -> None:
    """Give every norm layer the running mean and variance of all ranks' data together.

    Call it on every rank before you evaluate or save a model that uses `DistributedOptimizer`
    alone. A model that went through `prepare()` needs it only after forward passes that were not
    followed by an optimizer step. Statistics that already agree stay as they are.

    Args:
        model: The model whose batch norm and instance norm layers are updated, in place.
        process_set: The ranks whose statistics are combined.
    """
    layers = [
        (layer.running_mean, layer.running_var, layer.num_batches_tracked)
        for layer in model.modules()
        if isinstance(layer, NormBase)
        and layer.running_mean is not None
        and layer.running_var is not None
    ]
    size = len(members_of(process_set))

    def reduce(tensors: list[torch.Tensor], op: int) -> tuple[torch.Tensor, ...]:
        name = f"average_batch_norm.{op}"
        return _collectives.grouped_allreduce_(tensors, None, name, op, process_set=process_set)

    # In float64, where sums of equal float32 values are exact.
    own = [mean.to(torch.float64, copy=True) for mean, _, _ in layers]
    means = [total / size for total in reduce([mean.clone() for mean in own], Sum)]
    spreads = [
        variance + (mean - pooled).square()
        for (_, variance, _), mean, pooled in zip(layers, own, means, strict=True)
    ]
    for layer, mean, total in zip(layers, means, reduce(spreads, Sum), strict=True):
        layer[0].copy_(mean)
        layer[1].copy_(total / size)
    reduce([batches for _, _, batches in layers if batches is not None], Max)
