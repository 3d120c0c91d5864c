"""Copies an optimizer's state from one rank to the others."""

import torch

from roundel import _core
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel.torch._state import broadcast_named
from roundel.torch._structures import broadcast_structure
from roundel.torch._training.options import params_of

SHARDS_ATTRIBUTE = "_roundel_shards"  # in which an optimizer with shard=True has its Shards


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Give every rank's optimizer the state and the hyperparameters that `root_rank`'s has.

    Call it on every rank, for example after one rank has loaded a checkpoint. It takes no optimizer
    step, and works if some ranks have no state yet.

    Args:
        optimizer: This rank's optimizer. Its parameter groups must match on all ranks.
        root_rank: The rank whose state is sent.
        model: Ignored. It is accepted for compatibility with Horovod.
        process_set: The ranks that take part.
    """
    broadcast_state_of(optimizer, params_of(optimizer), root_rank, process_set)


def broadcast_state_of(
    optimizer: torch.optim.Optimizer,
    params: list[torch.Tensor],
    root_rank: int,
    process_set: ProcessSet,
) -> None:
    """Broadcast the state. `params` are the optimizer's, in an order that all ranks share."""
    set_id, groups = id_of(process_set), optimizer.param_groups
    group_of = {param: number for number, group in enumerate(groups) for param in group["params"]}
    # The labels make ranks whose optimizers differ fail together, before anything has changed.
    nothing = torch.empty(0, device="cpu")
    outline = [
        (f"group {group_of[param]}, parameter {index}, shape {list(param.shape)}", nothing)
        for index, param in enumerate(params)
    ]
    broadcast_named(outline, root_rank, "broadcast_optimizer_state.outline", set_id)

    options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    position_of = {param: index for index, param in enumerate(params)}
    # Some optimizers also keep entries that belong to no parameter.
    state = [
        (position_of.get(key), None if key in position_of else key, value)
        for key, value in optimizer.state.items()
    ]
    shards = getattr(optimizer, SHARDS_ATTRIBUTE, None)
    # With shard=True the ranks' parts already form one state, so only the options are sent.
    sent = options, None if shards is not None and shards.have_owners() else state
    options, received = broadcast_structure(
        sent, root_rank, "broadcast_optimizer_state", process_set
    )
    if _core.placement().rank == root_rank:
        return
    # load_state_dict() would cast the state to the parameters' dtype, and replace the group
    # dictionaries that the program may hold.
    for group, group_options in zip(groups, options, strict=True):
        group.update(group_options)
    if received is None:
        return
    if shards is not None:
        shards.forget_owners()
    optimizer.state.clear()
    for position, key, value in received:
        optimizer.state[key if position is None else params[position]] = value
