"""DistributedOptimizer with the arguments that it has in Horovod's TensorFlow module."""

from typing import Any

from roundel._basics import Average
from roundel._compression import Compresses, NoneCompressor
from roundel._options import Groups
from roundel._process_sets import ProcessSet, global_process_set


def DistributedOptimizer(  # noqa: N802
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compresses = NoneCompressor,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make a Keras optimizer average its gradients over all ranks before it applies them.

    This is `roundel.keras.DistributedOptimizer()`, with its arguments in the order that
    `horovod.tensorflow` has.

    Args:
        optimizer: A Keras 3 optimizer, new or with state. It may be a `LossScaleOptimizer`.
        name: Ignored. It is accepted for compatibility with Horovod.
        use_locking: Ignored. It is accepted for compatibility with Horovod.
        device_dense: Ignored. It is accepted for compatibility with Horovod.
        device_sparse: Ignored. It is accepted for compatibility with Horovod.
        compression: Shrinks the gradients for the transfer, as `Compression.fp16` does.
        sparse_as_dense: Converts sparse gradients to dense ones before they are reduced.
        backward_passes_per_step: Sums the gradients of this many batches on each rank, and then
            reduces and applies them once.
        op: How to combine the ranks' gradients: `Average` or `Sum`.
        gradient_predivide_factor: Divides the gradients before they are summed and multiplies the
            result afterwards, which avoids overflow. It is for `op=Average` only.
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
    import roundel.keras

    return roundel.keras.DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
