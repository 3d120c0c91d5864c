"""DistributedOptimizer: hooks an optimizer so that its ranks take the same steps."""

import warnings
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy

from roundel import _core
from roundel._basics import Average, Max, Sum
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel.torch._buckets import plan_buckets
from roundel.torch._reducer import Reducer
from roundel.torch._state import broadcast_named, broadcast_optimizer_state

OptimizerT = TypeVar("OptimizerT", bound=torch.optim.Optimizer)

_wrapped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def DistributedOptimizer(  # noqa: N802 - Horovod's name
    optimizer: OptimizerT,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    *,
    backward_passes_per_step: int = 1,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    root_rank: int | None = None,
) -> OptimizerT:
    """Make `optimizer` step with the average of all ranks' gradients, and return it.

    Gradients are final when `backward()` returns, so clipping and `GradScaler` work as they do in
    one process.

    Args:
        optimizer: Any PyTorch optimizer. It is hooked, not rebuilt, and keeps its state.
        named_parameters: Usually `model.named_parameters()`. Errors then quote these names.
        backward_passes_per_step: Reduce only on every k-th backward pass. The sum is not divided
            by k.
        op: `Average` or `Sum`.
        process_set: The ranks that train together. On other ranks nothing is hooked.
        root_rank: Broadcast this rank's weights and optimizer state now. Without it the call is
            local; if the weights differ at the first step, the first rank's are taken, with a
            warning.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
    if optimizer in _wrapped:
        raise TypeError("this optimizer has been through DistributedOptimizer already")
    if not isinstance(backward_passes_per_step, int) or backward_passes_per_step < 1:
        raise ValueError(
            f"backward_passes_per_step is {backward_passes_per_step!r}, but must be a whole number "
            "of 1 or more"
        )
    if op not in (Average, Sum):
        raise ValueError(f"op is {op!r}, but gradients can be reduced with Average or Sum only")
    set_id = id_of(process_set)
    if root_rank is not None and root_rank not in process_set.ranks:
        raise ValueError(f"root_rank is {root_rank!r}, which is not in {process_set}")
    if any(is_lazy(param) for group in optimizer.param_groups for param in group["params"]):
        raise ValueError("the model has lazy parameters; run one forward pass before wrapping")
    names = _names_of(optimizer, named_parameters)

    if process_set.included() and len(process_set.ranks) > 1:
        reducer = Reducer(optimizer, names, backward_passes_per_step, op, process_set)
        if root_rank is not None:
            # This call is collective, so it is the surest moment to fix the optimizer's name.
            reducer.parameters.name()
            broadcast_named(reducer.parameters.named(), root_rank, "DistributedOptimizer", set_id)
            broadcast_optimizer_state(optimizer, root_rank, process_set=process_set)
        hooks = _StepHooks(reducer, op, process_set, weights_agree=root_rank is not None)
        optimizer.register_step_pre_hook(hooks.before_step)
        optimizer.register_step_post_hook(hooks.after_step)
    _wrapped.add(optimizer)
    return optimizer


def _names_of(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[tuple[str, torch.Tensor]] | None
) -> dict[torch.Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) pairs, as model.named_parameters() does"
        )
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    names = {param: str(name) for name, param in pairs}
    for number, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            if param not in names:
                raise ValueError(
                    f"named_parameters lacks parameter {index} of the optimizer's group {number}, "
                    f"of shape {list(param.shape)}"
                )
    return names


class _StepHooks:
    def __init__(
        self, reducer: Reducer, op: int, process_set: ProcessSet, weights_agree: bool
    ) -> None:
        self._reducer = reducer
        self._op = op
        self._process_set = process_set
        self._known_equal = reducer.parameters.all if weights_agree else None

    def before_step(
        self, _optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # args[0] is the optimizer.
        if len(args) > 1 and callable(args[1]):
            args = (args[0], self._reducing(args[1]), *args[2:])
        elif kwargs.get("closure") is not None:
            kwargs = {**kwargs, "closure": self._reducing(kwargs["closure"])}
        else:
            self._reducer.finish_for_step()
        if self._known_equal is not self._reducer.parameters.all:
            self._equalise_weights()
            self._known_equal = self._reducer.parameters.all
        return args, kwargs

    def after_step(self, *_call: object) -> None:
        self._reducer.expect_new_gradients()

    def _reducing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The closure, with gradients and loss reduced: a line search must see one loss."""
        if isinstance(closure, _ReducingClosure):  # a subclass's step() is calling its base's
            return closure
        return _ReducingClosure(closure, self._reducer, self._op, id_of(self._process_set))

    def _equalise_weights(self) -> None:
        set_id, root = id_of(self._process_set), self._process_set.ranks[0]
        name = f"{self._reducer.parameters.name()}.weights"
        named = self._reducer.parameters.named()
        differing = set()
        # A bucket at a time, so that the copies take little memory.
        for bucket in plan_buckets(named, _core.bucket_size()):
            own = [param.detach() for param in bucket.params]
            roots = [torch.empty_like(weight) for weight in own]
            _core.broadcast([*own], [*roots], root, name, set_id, True, bucket.labels).wait()
            for label, weight, roots_weight in zip(bucket.labels, own, roots, strict=True):
                if not torch.allclose(weight, roots_weight, rtol=0, atol=0, equal_nan=True):
                    differing.add(label)
                    weight.copy_(roots_weight)
        flags = array("b", [label in differing for label, _ in named])
        _core.allreduce([flags], None, Max, 1.0, 1.0, name, set_id, True).wait()
        if any(flags):
            warnings.warn(
                f"the ranks have different weights ('{named[flags.index(1)][0]}' is the "
                f"first that differs), so all now take those of rank {root}. This step's "
                "gradients came from the old ones. Pass root_rank= to DistributedOptimizer, or "
                "call broadcast_parameters(model.state_dict(), root_rank=0) before training.",
                RuntimeWarning,
                stacklevel=4,
            )


class _ReducingClosure:
    def __init__(self, closure: Callable[[], Any], reducer: Reducer, op: int, set_id: int) -> None:
        self._closure = closure
        self._reducer = reducer
        self._op = op
        self._set_id = set_id

    def __call__(self) -> Any:
        self._reducer.expect_new_gradients()
        loss = self._closure()
        self._reducer.finish_for_step()
        if not isinstance(loss, torch.Tensor | float):
            return loss
        is_tensor = isinstance(loss, torch.Tensor)
        total = torch.as_tensor(loss, dtype=None if is_tensor else torch.float64).detach().clone()
        name = f"{self._reducer.parameters.name()}.loss"
        _core.allreduce([total], None, self._op, 1.0, 1.0, name, self._set_id, True).wait()
        return total if is_tensor else total.item()
