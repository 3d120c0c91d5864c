"""DistributedOptimizer, and models that are loaded with one."""

import os
from typing import Any

import keras

from roundel._basics import Average, Sum
from roundel._compression import Compresses, NoneCompressor
from roundel._options import Groups, Options, checked_groups, checked_passes
from roundel._process_sets import ProcessSet, global_process_set
from roundel._reduction import Reduction, as_layers
from roundel.keras import _saving
from roundel.keras._backends import BACKEND
from roundel.keras._replica import Replica, replica_of
from roundel.keras._sync_batch_norm import SyncBatchNormalization


def DistributedOptimizer(  # noqa: N802
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compresses = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Return the optimizer itself, which from now on reduces the gradients that it is to apply.

    Args:
        optimizer: Of Keras 3, with or without state. It may be inside a `LossScaleOptimizer`.
        name: Unused.
        device_dense: Unused.
        device_sparse: Unused.
        compression: Such as `Compression.fp16`.
        sparse_as_dense: Makes sparse gradients dense first.
        gradient_predivide_factor: Gradients are divided by it before the sum, against overflow.
        op: `Average` or `Sum`.
        backward_passes_per_step: Gradients are summed over this many calls, and reduced once.
        average_aggregated_gradients: Divides that sum by their number.
        num_groups: The old name of `groups`.
        groups: On TensorFlow, how many buckets there are, or a list of variables for each.
        process_set: The ranks that take part. On any other, nothing is reduced.
        scale_local_gradients: Divides the gradients of local variables by the number of ranks.
    """
    inner = _checked(optimizer)
    if op not in (Average, Sum):
        raise ValueError(f"op is {op!r}, but for a Keras optimizer must be Average or Sum")
    passes = checked_passes(backward_passes_per_step)
    groups = checked_groups(groups, num_groups, BACKEND.TENSORS.key)
    options = Options(
        compression, op, gradient_predivide_factor, groups, sparse_as_dense, process_set
    )
    if passes > 1:
        _accumulate(inner, passes)
    reduction = Reduction(BACKEND.TENSORS, options, scale_local_gradients)
    Replica(inner, reduction, 1 if average_aggregated_gradients else passes).hook(optimizer)
    return optimizer


def PartialDistributedOptimizer(  # noqa: N802
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compresses = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
) -> Any:
    """`DistributedOptimizer`, but each rank keeps its own variables for `local_layers`."""
    layers = as_layers(local_layers)
    DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    replica = replica_of(optimizer)
    assert replica is not None
    replica.reduction.local_layers = layers
    return optimizer


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Compresses = NoneCompressor,
    legacy_opts: bool = False,
) -> Any:
    """Load a model with its optimizer distributed as it was, and its synchronised layers.

    A file cannot hold a process set or local variables. If the optimizer had them, wrap it again.
    """
    objects = {optimizer.__name__: optimizer for optimizer in custom_optimizers or ()}
    # In the older formats, this would take the place of every batch normalisation.
    if not str(filepath).endswith((".h5", ".hdf5")):
        objects["BatchNormalization"] = SyncBatchNormalization
    model = keras.models.load_model(filepath, objects | (custom_objects or {}))
    _saving.restore_layers(model)
    if getattr(model, "optimizer", None) is not None:
        if (options := _saving.saved_options(model.optimizer)) is not None:
            DistributedOptimizer(model.optimizer, compression=compression, **options)
        if keras.backend.backend() == "tensorflow":
            model.jit_compile = False
    return model


def _checked(optimizer: Any) -> Any:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = type(optimizer)
        raise TypeError(
            f"expected an optimizer of Keras 3, such as keras.optimizers.Adam(), but got "
            f"{kind.__module__}.{kind.__name__}. Those of TF1 and of tf_keras are not supported"
        )
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if type(inner).stateless_apply is not keras.optimizers.Optimizer.stateless_apply:
        raise TypeError(
            f"{type(inner).__name__} has a stateless_apply() of its own, which could apply "
            "gradients unreduced; override update_step() or apply() instead"
        )
    return inner


def _accumulate(optimizer: Any, passes: int) -> None:
    """Turn on Keras's own accumulation, so that a saved optimizer has only variables it knows."""
    own = optimizer.gradient_accumulation_steps
    if own not in (None, passes):
        raise ValueError(
            f"backward_passes_per_step is {passes}, but the optimizer has "
            f"gradient_accumulation_steps={own}; give only one of them"
        )
    if own is None and optimizer.built:
        raise ValueError(
            "the optimizer has been built with no room to accumulate gradients; pass "
            "backward_passes_per_step before its first step, or make a new one"
        )
    optimizer.gradient_accumulation_steps = passes
