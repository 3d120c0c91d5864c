"""prepare(): from one device to many in one call."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from roundel import _basics, _session
from roundel.torch._data.loader import check_loader, shard
from roundel.torch._data.shares import Split
from roundel.torch._distributed.implicit import adapt_torchmetrics, provide_default_group
from roundel.torch._gpu import device, init
from roundel.torch._optimizer import is_wrapped
from roundel.torch._prepared.optimizers import distribute, follow_models, look_at_schedules
from roundel.torch._prepared.schedules import is_scheduler
from roundel.torch._prepared.strays import strays
from roundel.torch._sharding.shards import shards_of
from roundel.torch._state import broadcast_parameters
from roundel.torch._sync_batch_norm import SyncBatchNorm
from roundel.torch._training.options import params_of

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")


@overload
def prepare(one: A, /, **options: Any) -> A: ...


@overload
def prepare(one: A, two: B, /, **options: Any) -> tuple[A, B]: ...


@overload
def prepare(one: A, two: B, three: C, /, **options: Any) -> tuple[A, B, C]: ...


@overload
def prepare(
    *objects: Any,
    evaluation: bool = ...,
    split: Split = ...,
    move_batches: bool = ...,
    **options: Any,
) -> Any: ...


def prepare(
    *objects: Any,
    evaluation: bool = False,
    split: Split = "interleaved",
    move_batches: bool = True,
    **options: Any,
) -> Any:
    """Make models, optimizers and DataLoaders data-parallel, and return them in the same order.

    Every rank must call it, and it calls `init()` for you. On N ranks the unchanged training loop
    then behaves like one process with N times the batch size. An epoch has 1/N of the steps, and
    the learning rate is not scaled.

    ```python
    model, optimizer, loader = hvd.prepare(model, optimizer, loader)
    test_loader = hvd.prepare(test_loader, evaluation=True)
    ```

    - A model is moved to this rank's device, and gets rank 0's parameters and buffers. It is not
      wrapped.
    - An optimizer becomes a `DistributedOptimizer`, and gets rank 0's state.
    - A DataLoader is copied. The copy has the same batch size, and yields this rank's share of the
      data, on this rank's device.
    - A scheduler is returned unchanged. If it is stepped after every batch, create it after this
      call, from the `len()` of the new loader.

    Args:
        *objects: Any number of models, optimizers, DataLoaders and schedulers, in any order.
        evaluation: Give each sample to exactly one rank, with no padding. Ranks may then run
            different numbers of steps, so the loop must not call a collective. Prepare such loaders
            in a call that has no optimizer.
        split: How the data is divided. With `"interleaved"`, each rank gets a slice of the batch
            that one process would have. With `"contiguous"`, it gets an unbroken run of batches,
            for a model that carries state from one to the next. Use `"own"` if each rank already
            loads its own part of the data.
        move_batches: Pass `False` to leave the batches on the CPU.
        **options: Keyword arguments for `DistributedOptimizer`, such as `backward_passes_per_step`
            or `shard`, but not `process_set`.

    Returns:
        The prepared object if one was passed, and otherwise a tuple of them.

    Raises:
        TypeError: An object is of another kind, or is wrapped in `DistributedDataParallel` or
            `DataParallel`.
        ValueError: The ranks do not hold the same data, there is too little of it for every rank to
            train, or a loader is already prepared.
    """
    _check(objects, evaluation, split, options)
    init()
    _session.current.calls_of_prepare += 1
    is_shared = _basics.size() > 1
    if is_shared:
        provide_default_group()
    models = [one for one in objects if isinstance(one, nn.Module)]
    # Loaders go first, so that a refusal leaves the rest as it was.
    results = [
        shard(one, not evaluation, split, models, move_batches)
        if isinstance(one, DataLoader)
        else one
        for one in objects
    ]
    for model in models:
        model.to(device())
        broadcast_module(model)
        if is_shared:
            _synchronise_batch_norm(model)
            strays().add(model)
    if models:
        _session.current.newest_models = list(map(weakref.ref, models))
    optimizers = [one for one in objects if isinstance(one, Optimizer)]
    if is_shared and models and not (evaluation or optimizers):  # or else distribute() does it
        follow_models(models)
    for optimizer in optimizers:
        _move(optimizer)
        distribute(optimizer, models, **options)
    if is_shared and optimizers:
        strays().inherit(options)
    if is_shared:
        adapt_torchmetrics()
        fresh = strays().fresh_optimizers() if _session.current.newest_models else []
        look_at_schedules(list(filter(is_scheduler, objects)), fresh)
    return results[0] if len(results) == 1 else tuple(results)


def broadcast_module(model: nn.Module) -> None:
    """Copy rank 0's parameters and buffers, including the buffers that `state_dict()` omits."""
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    broadcast_parameters([pair for pair in named if pair[1].layout is torch.strided], 0)


def _synchronise_batch_norm(model: nn.Module) -> None:
    """PyTorch's SyncBatchNorm refuses a CPU's tensors, so its layers become Roundel's."""
    for layer in model.modules():
        if type(layer) is nn.SyncBatchNorm and layer.process_group is None:
            layer.__class__ = SyncBatchNorm  # type: ignore[assignment]


def _move(optimizer: Optimizer) -> None:
    """Move an optimizer's state, and any parameters that belong to no model, to the device."""
    if device().type == "cpu":
        return
    for param in params_of(optimizer):
        param.data = param.data.to(device())
    shards = shards_of(optimizer)  # if they have owners, it has stepped on the device already
    if optimizer.state and not (shards is not None and shards.have_owners()):
        optimizer.load_state_dict(optimizer.state_dict())  # which knows what stays on the host


def _check(
    objects: Sequence[object], evaluation: bool, split: Split, options: dict[str, Any]
) -> None:
    if not objects:
        raise TypeError("prepare() needs a model, an optimizer or a DataLoader, passed by position")
    optimizers = [one for one in objects if isinstance(one, Optimizer)]
    if options and (not optimizers or any(map(is_wrapped, optimizers))):
        raise TypeError(
            f"prepare() got {', '.join(options)}, which it would pass to DistributedOptimizer, but "
            "it got no optimizer or one that is already distributed. Check the spelling, and give "
            "such options in the call that first wraps the optimizer"
        )
    if evaluation and optimizers:
        raise TypeError(
            "prepare() got both evaluation=True and an optimizer, so the training loader would be "
            "prepared for evaluation too. Prepare the evaluation loaders in a call of their own"
        )
    if "process_set" in options:
        raise TypeError(
            "prepare() always uses all ranks, and takes no process_set. To train on a process set, "
            "use DistributedOptimizer"
        )
    for number, one in enumerate(objects, 1):
        if isinstance(one, DataLoader):
            check_loader(one, split)
        elif isinstance(one, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise TypeError(
                f"prepare() takes the place of {type(one).__name__}. Remove that wrapper, or pass "
                "its .module"
            )
        elif isinstance(one, nn.Module):
            if any(map(is_lazy, itertools.chain(one.parameters(), one.buffers()))):
                raise ValueError(
                    "the model has lazy parameters, whose shapes are not known yet. Run one "
                    "forward pass before prepare()"
                )
        elif not isinstance(one, Optimizer) and not is_scheduler(one):
            raise TypeError(
                f"argument {number} is a {type(one).__name__}, but prepare() takes models, "
                "optimizers, DataLoaders and schedulers. Put a data set in a DataLoader first"
            )
