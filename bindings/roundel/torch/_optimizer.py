"""DistributedOptimizer: hooks an optimizer so that its ranks take the same steps."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import TypeVar

import torch

from roundel._basics import Adasum, Average
from roundel._compression import Compresses, NoneCompressor
from roundel._options import Groups, checked_groups, checked_passes
from roundel._process_sets import ProcessSet, global_process_set, members_of
from roundel.torch._sharding.coupling import refuse_coupling
from roundel.torch._sharding.step import consolidate, shard_step
from roundel.torch._training import naming
from roundel.torch._training.adasum import AdasumStep
from roundel.torch._training.controls import Controls
from roundel.torch._training.hooking import hook_step
from roundel.torch._training.options import (
    Options,
    check_optimizer,
    names_of,
)
from roundel.torch._training.parameters import Parameters
from roundel.torch._training.reducer import Reducer
from roundel.torch._training.replica import Replica
from roundel.torch._training.step import ReducingStep

OptimizerT = TypeVar("OptimizerT", bound=torch.optim.Optimizer)

# An optimizer stays hooked across shutdown(), so this lasts as long as the optimizers do.
_wrapped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def is_wrapped(optimizer: torch.optim.Optimizer) -> bool:
    return optimizer in _wrapped


def wrapped_optimizers() -> list[torch.optim.Optimizer]:
    return list(_wrapped)


def DistributedOptimizer(  # noqa: N802 - Horovod's name
    optimizer: OptimizerT,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Compresses = NoneCompressor,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    root_rank: int | None = None,
    shard: bool = False,
) -> OptimizerT:
    """Make `optimizer` step with the average of all ranks' gradients, and return it.

    Gradients are final when `backward()` returns, so clipping and `GradScaler` work as they do in
    one process. The optimizer gains the methods `no_sync`, `synchronize`, `skip_synchronize` and
    `set_backward_passes_per_step`.

    Args:
        optimizer: Any PyTorch optimizer. It is hooked, not rebuilt, and keeps its state.
        named_parameters: Usually `model.named_parameters()`. Errors then quote these names.
        compression: Such as `Compression.bf16`, for dense gradients on their way.
        backward_passes_per_step: Reduce only on every k-th backward pass. The sum is not divided
            by k.
        op: `Average`, `Sum`, `Min` or `Max` of the gradients, or `Adasum` of the ranks' updates.
        gradient_predivide_factor: Divide by this before the sum, and multiply by it after.
        num_groups: The old spelling of `groups`.
        groups: Which gradients travel together: a number of groups, or lists of parameters.
        sparse_as_dense: Send sparse gradients as dense ones. They are sparse again afterwards.
        process_set: The ranks that train together. On other ranks nothing is hooked.
        root_rank: Broadcast this rank's weights and optimizer state now. Without it the call is
            local; if the weights differ at the first step, the first rank's are taken, with a
            warning.
        shard: Each rank updates, and keeps the state of, only its part of the parameters. The
            result is the same. `state_dict()` then needs `consolidate_state_dict()` on every rank.
    """
    check_optimizer(optimizer)
    if is_wrapped(optimizer):
        raise TypeError("this optimizer has been through DistributedOptimizer already")
    passes = checked_passes(backward_passes_per_step)
    options = Options(
        compression,
        op,
        gradient_predivide_factor,
        checked_groups(groups, num_groups),
        sparse_as_dense,
        process_set,
        names_of(optimizer, named_parameters),
    )
    if root_rank is not None and root_rank not in members_of(process_set):
        raise ValueError(f"root_rank is {root_rank!r}, which is not in {process_set}")
    if shard and op == Adasum:
        raise ValueError("with op=Adasum every rank updates every parameter, so it cannot shard")
    if shard:
        refuse_coupling(optimizer)

    is_shared = process_set.included() and len(members_of(process_set)) > 1
    reducer = Reducer(optimizer, options, passes) if is_shared and op != Adasum else None
    controls = Controls(optimizer, reducer)
    if is_shared:
        replica = Replica(
            reducer.parameters if reducer else Parameters(optimizer, options), reducer
        )
        if root_rank is not None:
            naming.catch_up(replica.parameters.names, replica.parameters.named(), process_set)
            replica.copy_from(root_rank)
        if shard:
            shard_step(optimizer, replica)
        step = ReducingStep(replica, reducer, controls) if reducer else AdasumStep(replica)
        hook_step(optimizer, step)
    controls.install(options, passes)
    if shard:  # only then, since Lightning takes it for a sign of sharding
        vars(optimizer)["consolidate_state_dict"] = partial(consolidate, optimizer, options)
    _wrapped.add(optimizer)
    return optimizer
