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
    """Make a Keras optimizer average its gradients over all ranks before it applies them.

    A model that is compiled with it trains on all ranks together. `fit()` makes the ranks' weights
    equal when it starts, and reports the metrics of all ranks. Give each rank its own part of the
    data.

    ```python
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam())
    model.compile(optimizer, "sparse_categorical_crossentropy")
    ```

    Args:
        optimizer: A Keras 3 optimizer, new or with state. It may be a `LossScaleOptimizer`.
        name: Ignored. It is accepted for compatibility with Horovod.
        device_dense: Ignored. It is accepted for compatibility with Horovod.
        device_sparse: Ignored. It is accepted for compatibility with Horovod.
        compression: Shrinks the gradients for the transfer, as `Compression.fp16` does.
        sparse_as_dense: Converts sparse gradients to dense ones before they are reduced.
        gradient_predivide_factor: Divides the gradients before they are summed and multiplies the
            result afterwards, which avoids overflow. It is for `op=Average` only.
        op: How to combine the ranks' gradients: `Average` or `Sum`.
        backward_passes_per_step: Sums the gradients of this many batches on each rank, and then
            reduces and applies them once.
        average_aggregated_gradients: Divides that sum by `backward_passes_per_step`.
        num_groups: Deprecated. Pass `groups` instead.
        groups: In a TensorFlow graph, which gradients are reduced together: a number of groups, or
            a list of variables for each group. By default they are grouped by size.
        process_set: The ranks that train together. On any other rank, nothing is reduced.
        scale_local_gradients: Divides the gradients of local variables, which are not reduced, by
            the number of ranks.

    Returns:
        The optimizer that was passed in. It gains the method `register_local_var(variable)`, which
            keeps that variable's gradient from being reduced.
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
    """Distribute an optimizer as `DistributedOptimizer()` does, but keep some layers local.

    Args:
        optimizer: A Keras 3 optimizer, new or with state. It may be a `LossScaleOptimizer`.
        name: Ignored. It is accepted for compatibility with Horovod.
        device_dense: Ignored. It is accepted for compatibility with Horovod.
        device_sparse: Ignored. It is accepted for compatibility with Horovod.
        compression: Shrinks the gradients for the transfer, as `Compression.fp16` does.
        sparse_as_dense: Converts sparse gradients to dense ones before they are reduced.
        gradient_predivide_factor: Divides the gradients before they are summed and multiplies the
            result afterwards, which avoids overflow. It is for `op=Average` only.
        op: How to combine the ranks' gradients: `Average` or `Sum`.
        groups: In a TensorFlow graph, which gradients are reduced together: a number of groups, or
            a list of variables for each group. By default they are grouped by size.
        process_set: The ranks that train together. On any other rank, nothing is reduced.
        local_layers: A layer or a list of layers whose variables each rank trains by itself.
        scale_local_gradients: Divides the gradients of local variables, which are not reduced, by
            the number of ranks.
        backward_passes_per_step: Sums the gradients of this many batches on each rank, and then
            reduces and applies them once.
        average_aggregated_gradients: Divides that sum by `backward_passes_per_step`.

    Returns:
        The optimizer that was passed in. It gains the method `register_local_var(variable)`, which
            keeps that variable's gradient from being reduced.
    """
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
    """Load a saved model, and distribute its optimizer as it was when the model was saved.

    `SyncBatchNormalization` layers are restored too. A file cannot hold a process set or local
    variables, so if the optimizer had those, call `DistributedOptimizer(model.optimizer, ...)` with
    them after loading.

    Args:
        filepath: The file that `model.save()` has written.
        custom_optimizers: Optimizer classes of your own that the file refers to.
        custom_objects: As in `keras.models.load_model()`.
        compression: Shrinks the gradients for the transfer, as `Compression.fp16` does.
        legacy_opts: Ignored. It is accepted for compatibility with Horovod.

    Returns:
        The model, ready to go on training.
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
            "the optimizer has already been built without variables for gradient accumulation. "
            "Pass backward_passes_per_step before its first step, or create a new optimizer"
        )
    optimizer.gradient_accumulation_steps = passes
