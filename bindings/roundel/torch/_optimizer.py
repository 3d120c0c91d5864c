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

    Gradients are reduced while the backward pass runs, and are final when `backward()` returns.
    Clipping and `GradScaler` therefore work as they do in one process. Every rank must call
    `step()` the same number of times, or else call `join()`. `prepare()` makes this call for you,
    and also shards the data.

    ```python
    hvd.init()
    model.to(hvd.device())
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    ```

    The optimizer gains these methods:

    - `with optimizer.no_sync():` Backward passes inside the block only accumulate. The next one
      outside it reduces the accumulated gradients.
    - `optimizer.synchronize()` reduces the gradients now. Call it before you clip part-way through
      an accumulation.
    - `with optimizer.skip_synchronize():` A `step()` inside the block treats a `.grad` that you
      have replaced as already reduced.
    - `optimizer.set_backward_passes_per_step(k)` changes `backward_passes_per_step`, counting from
      now.
    - `optimizer.consolidate_state_dict(to=None)` exists only with `shard=True`. Every rank calls
      it, and until the next step `state_dict()` then works on rank `to`, by default the lowest.

    Args:
        optimizer: Any PyTorch optimizer. It gets hooks, and keeps its class and its state.
        named_parameters: Usually `model.named_parameters()`. Error messages quote these names,
            which must cover all of the optimizer's parameters.
        compression: How dense gradients are sent, such as `Compression.bf16`.
        backward_passes_per_step: Reduce only on every k-th backward pass. The accumulated gradient
            is not divided by k.
        op: How the ranks' gradients are combined: `Average`, `Sum`, `Min` or `Max`. With `Adasum`,
            each rank steps with its own gradients and the updates are combined.
        gradient_predivide_factor: With `Average`, divide by this before the sum and multiply by it
            afterwards, to keep half-precision sums in range.
        num_groups: Horovod's older name for an integer `groups`.
        groups: Which gradients are reduced together: a number of groups, or lists of parameters. By
            default they are grouped by size.
        sparse_as_dense: Send sparse gradients as dense ones. They are sparse again afterwards.
        process_set: The ranks that train together. On other ranks the optimizer steps locally.
        root_rank: Broadcast this rank's parameters and optimizer state now. Without it the call
            involves no other rank. If the weights then differ at the first step, all ranks take
            those of the lowest rank, with a warning.
        shard: Let each rank update, and keep the optimizer state of, only its part of the
            parameters. The result is the same, for about 1/N of the optimizer's memory and work.

    Returns:
        The same optimizer object.

    Raises:
        TypeError: `optimizer` is not a PyTorch optimizer, or is already distributed.
        ValueError: An argument is invalid, or `shard=True` is given for an optimizer that does not
            update each parameter independently, such as LBFGS.
    """
    check_optimizer(optimizer)
    if is_wrapped(optimizer):
        raise TypeError(
            "this optimizer has been through DistributedOptimizer already, perhaps in prepare(). "
            "Remove the second call"
        )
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
        raise ValueError(
            "with op=Adasum every rank updates every parameter, so it cannot shard. Leave out "
            "shard=True, or use another op"
        )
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
