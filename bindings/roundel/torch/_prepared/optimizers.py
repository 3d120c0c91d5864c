"""What prepare() and the integrations do for an optimizer, beyond DistributedOptimizer."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from roundel import _basics
from roundel._compat.torch import never_compiled
from roundel.torch._data.separation import separation
from roundel.torch._optimizer import DistributedOptimizer, is_wrapped
from roundel.torch._prepared.schedules import ScheduleCheck
from roundel.torch._training.buffers import buffers
from roundel.torch._training.hooking import Call, hook_step
from roundel.torch._training.optimizer_state import broadcast_optimizer_state
from roundel.torch._training.options import params_of
from roundel.torch._training.watch import is_reduced


class _AroundStep:
    """The step hooks of a prepared optimizer, which check its schedule and keep seeds apart."""

    def __init__(self) -> None:
        self.schedule = ScheduleCheck()

    @never_compiled
    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if not self.schedule.is_settled:
            self.schedule.before_step(optimizer)
        return args, kwargs

    @never_compiled
    def after(self, *_call: object) -> None:
        separation().separate()  # in case the program has seeded all ranks alike again


# An optimizer stays hooked across shutdown(), so this lasts as long as the optimizers do.
_hooked: weakref.WeakKeyDictionary[Optimizer, _AroundStep] = weakref.WeakKeyDictionary()


def distribute(optimizer: Optimizer, models: Sequence[nn.Module], **options: Any) -> None:
    """Give an optimizer rank 0's state, and wrap it if it is not wrapped yet. It is collective.

    From then on the models' buffers are synchronised with the gradients, and each rank gets its own
    random numbers once training starts.
    """
    if is_wrapped(optimizer):
        broadcast_optimizer_state(optimizer, 0)
    else:
        wrap(optimizer, models, **{"root_rank": 0, **options})
    if _basics.size() > 1:
        _hook(optimizer)
        follow_models(models)


def follow_models(models: Sequence[nn.Module]) -> None:
    """Synchronise the models' buffers, and watch for the start of training. It is collective."""
    for model in models:
        buffers().add(model)
    separation().await_forward(_is_trained)


def wrap(optimizer: Optimizer, models: Sequence[nn.Module], **options: Any) -> None:
    names = {param: f"parameter {index}" for index, param in enumerate(params_of(optimizer))}
    for number, model in enumerate(models):
        prefix = f"model {number}" if len(models) > 1 else ""
        names |= {param: name for name, param in model.named_parameters(prefix)}
    named = [(name, param) for param, name in names.items()]
    DistributedOptimizer(optimizer, **{"named_parameters": named, **options})
    if _basics.size() > 1:
        _hook(optimizer)


def look_at_schedules(schedulers: Sequence[Any], fresh: Sequence[Optimizer]) -> None:
    """Let each optimizer's ScheduleCheck see the schedulers that exist now.

    The `fresh` optimizers are not wrapped yet, and will be at the next backward pass.
    """
    for optimizer in fresh:
        _hook(optimizer)
    for optimizer, hooks in [*_hooked.items()]:
        hooks.schedule.look(optimizer, schedulers)


def _hook(optimizer: Optimizer) -> None:
    if optimizer not in _hooked:
        _hooked[optimizer] = hooks = _AroundStep()
        hook_step(optimizer, hooks)


def _is_trained(module: nn.Module) -> bool:
    return any(map(is_reduced, module.parameters()))
