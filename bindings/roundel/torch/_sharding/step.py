"""Makes step() update only what this rank owns."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from roundel._compat.torch import POST_HOOKS, PRE_HOOKS, never_compiled
from roundel._process_sets import members_of
from roundel.torch._sharding.drift import DriftCheck
from roundel.torch._sharding.shards import Shards, shards_of
from roundel.torch._training.hooking import with_closure
from roundel.torch._training.options import Options
from roundel.torch._training.replica import Replica


def shard_step(optimizer: torch.optim.Optimizer, replica: Replica) -> None:
    """Replace step(). Hooks and closures run outside the update, so they see every gradient."""
    inner, shards = optimizer.step, Shards(replica.parameters)
    drift = DriftCheck(replica, shards)

    @never_compiled
    @functools.wraps(inner)
    def step(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        attributes = vars(self)
        before, after = attributes[PRE_HOOKS], attributes[POST_HOOKS]
        args = (self, *args)
        for hook in before.values():
            args, kwargs = hook(self, args, kwargs) or (args, kwargs)
        args, kwargs = with_closure(_called_ahead, args, kwargs) or (args, kwargs)
        if shards.check_ranks(drift.has_cause()):
            drift.compare()
        with shards.updating_own():
            attributes[PRE_HOOKS], attributes[POST_HOOKS] = {}, {}
            try:
                result = inner(*args[1:], **kwargs)
            finally:
                attributes[PRE_HOOKS], attributes[POST_HOOKS] = before, after
        drift.note_update()
        for hook in after.values():
            hook(self, args, kwargs)
        return result

    def get_state() -> object:
        shards.refuse_fragment()
        return type(optimizer).__getstate__(optimizer)

    vars(optimizer).update(step=types.MethodType(step, optimizer), __getstate__=get_state)
    optimizer.register_state_dict_pre_hook(shards.refuse_fragment)
    optimizer.register_load_state_dict_post_hook(shards.forget_owners)


def consolidate(optimizer: torch.optim.Optimizer, options: Options, to: int | None = None) -> None:
    """Gather the whole state on rank `to`, by default the lowest. Every rank must call it.

    `state_dict()` then works on that rank until the next step.
    """
    members = members_of(options.process_set)
    if to is not None and to not in members:
        raise ValueError(
            f"consolidate_state_dict() got to={to!r}, which is not in {options.process_set}"
        )
    if (shards := shards_of(optimizer)) is not None:
        shards.gather(members[0] if to is None else to)


def _called_ahead(closure: Callable[[], Any]) -> Callable[[], Any]:
    """Run the closure now, before gradients are hidden, and return one that gives its loss."""
    with torch.enable_grad():
        losses = [closure()]

    def give_loss() -> Any:
        if not losses:
            raise RuntimeError(
                "this optimizer calls its closure more than once in a step, which needs all the "
                "weights on every rank; leave out shard=True"
            )
        return losses.pop()

    return give_loss
