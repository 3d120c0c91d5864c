"""Batch normalisation over the samples of all ranks."""

from typing import Any

import keras
from keras import ops

from roundel import _basics, _core
from roundel._compat.keras import (
    is_finding_shapes,
    local_moments,
    overrides_moments,
    reduction_axes_of,
)
from roundel._process_sets import ProcessSet, global_process_set
from roundel.keras import _step
from roundel.keras._backends import BACKEND


@overrides_moments
class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """Batch normalization that uses the mean and variance of all ranks' batches together.

    The batches may differ in size. The layer is saved as Keras's own `BatchNormalization`, so the
    model opens without Roundel, and `load_model()` makes it synchronized again.

    Args:
        fused: Must be `False`. It is accepted for compatibility with Horovod.
        **options: The arguments of `keras.layers.BatchNormalization`.
    """

    def __init__(self, fused: bool | None = False, **options: Any) -> None:
        if fused is not False:
            raise ValueError(f"fused is {fused!r}, but must be False; pass the axis as axis=")
        super().__init__(**options)
        self.supports_jit = keras.backend.backend() != "tensorflow"

    def moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        """Return the mean and the variance over all ranks. Keras calls this during training.

        Args:
            inputs: This rank's batch.
            mask: Which positions of the batch count, or `None` for all.
        """
        # Keras also calls layers to find their shapes, which one rank may do alone.
        if not _core.is_initialized() or _basics.size() == 1 or is_finding_shapes():
            return local_moments(self, inputs, mask)
        return _moments_over(global_process_set, self, inputs, mask)


def moments_of_stock_layer(layer: Any, inputs: Any, mask: Any) -> tuple[Any, Any]:
    """Honour `synchronized=True`, which in Keras itself has no effect without tf.distribute."""
    step = _step.current.get()
    if step is None or not layer.synchronized or is_finding_shapes():
        return local_moments(layer, inputs, mask)
    return _moments_over(step.process_set, layer, inputs, mask)


def _moments_over(process_set: ProcessSet, layer: Any, inputs: Any, mask: Any) -> tuple[Any, Any]:
    axes = reduction_axes_of(layer)
    counts = ops.ones_like(inputs)
    if mask is not None:
        counts = counts * ops.cast(ops.expand_dims(mask, -1), inputs.dtype)
        inputs = ops.where(counts > 0, inputs, 0)
    sums = ops.stack([ops.sum(inputs, axes, keepdims=True), ops.sum(counts, axes, keepdims=True)])
    total, count = ops.unstack(_sum_over_ranks(sums, "mean", process_set), 2)
    count = ops.maximum(count, 1)
    mean = total / count
    # A second exchange, since a sum of squares would lose the variance of values far from 0.
    squares = ops.sum(ops.square(inputs - mean) * counts, axes, keepdims=True)
    variance = _sum_over_ranks(squares, "variance", process_set) / count
    return ops.reshape(mean, [-1]), ops.reshape(variance, [-1])


@BACKEND.as_written
def _sum_over_ranks(tensor: Any, what: str, process_set: ProcessSet) -> Any:
    name = f"SyncBatchNormalization.{what}"
    return BACKEND.allreduce(tensor, _basics.Sum, name, process_set)


# Keras saves a layer under these.
SyncBatchNormalization.__module__ = "keras.layers"
SyncBatchNormalization.__name__ = "BatchNormalization"
