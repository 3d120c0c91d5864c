"""A gradient tape whose gradients are reduced over the ranks."""

from typing import Any

import tensorflow as tf

from roundel import _seed_generators
from roundel._basics import Average
from roundel._compression import Compresses, NoneCompressor
from roundel._options import Groups, Options, checked_groups
from roundel._process_sets import ProcessSet, global_process_set
from roundel._reduction import Reduction, as_layers
from roundel._tensorflow import once
from roundel._tensorflow.tensors import TENSORS, as_written

_NAME = "DistributedGradientTape"
Pairs = list[tuple[Any, Any]]

# This cannot wait for the first tape, which may be made after its forward pass has drawn masks.
_seed_generators.install()


class DistributedTape(tf.GradientTape):  # type: ignore[misc]
    """A view of a GradientTape whose `gradient()` reduces over the ranks."""

    __slots__ = ("_reduction",)

    def __init__(self, tape: tf.GradientTape, reduction: Reduction) -> None:
        # They share one recording, and the given tape's gradients stay local.
        self.__dict__ = tape.__dict__  # type: ignore[misc]
        self._reduction = reduction

    def register_local_source(self, source: Any) -> None:
        """Keep the gradient of one source local to each rank, so that it is not reduced.

        Args:
            source: A variable or a tensor that will be passed to `gradient()`.
        """
        self._reduction.local_variables.append(source)

    @as_written
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Compute gradients, and reduce them over the ranks. Every rank must call this.

        Args:
            target: The tensor to differentiate, usually the loss.
            sources: The variables or tensors to differentiate by, in the same order on every rank.
            output_gradients: As in `tf.GradientTape.gradient()`.
            use_generic_names: Leaves the enclosing name scopes out of the operations' names. Pass
                it where the ranks trace different code.
            unconnected_gradients: As in `tf.GradientTape.gradient()`. In a graph, pass `"zero"` if
                only some ranks use a source.

        Returns:
            The reduced gradients, in the structure of `sources`.
        """
        flat = tf.nest.flatten(sources)
        gradients = super().gradient(target, flat, output_gradients, unconnected_gradients)
        reduction = self._reduction
        if reduction.has_peers():
            gradients = reduction.align(gradients, flat, _NAME)
            gradients = reduction.reduce(gradients, flat, _NAME, is_scoped=not use_generic_names)
            once.note_reduced(gradients, flat, reduction)
        return tf.nest.pack_sequence_as(sources, gradients)

    @as_written
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[Pairs, Pairs]:
        """Call `gradient()`, and separate the local gradients from the reduced ones.

        Args:
            target: The tensor to differentiate, usually the loss.
            sources: The variables or tensors to differentiate by, in the same order on every rank.
            output_gradients: As in `tf.GradientTape.gradient()`.
            use_generic_names: Leaves the enclosing name scopes out of the operations' names. Pass
                it where the ranks trace different code.

        Returns:
            Two lists of `(source, gradient)` pairs. The first has the local sources, and the second
                has all others.
        """
        flat = tf.nest.flatten(sources)
        gradients = self.gradient(target, flat, output_gradients, use_generic_names)
        own: Pairs = []
        shared: Pairs = []
        local = self._reduction.local_keys()
        for source, gradient in zip(flat, gradients, strict=True):
            (own if TENSORS.key(source) in local else shared).append((source, gradient))
        return own, shared


@as_written
def DistributedGradientTape(  # noqa: N802
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compresses = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> DistributedTape:
    """Wrap a gradient tape so that its `gradient()` returns the average over all ranks.

    ```python
    with tf.GradientTape() as tape:
        loss = loss_of(y, model(x))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    ```

    Args:
        gradtape: A `tf.GradientTape`, before or after it has recorded.
        device_dense: Ignored. It is accepted for compatibility with Horovod.
        device_sparse: Ignored. It is accepted for compatibility with Horovod.
        compression: Shrinks the gradients for the transfer, as `Compression.fp16` does.
        sparse_as_dense: Converts sparse gradients to dense ones before they are reduced.
        op: How to combine the ranks' gradients: `Average`, `Sum`, `Adasum`, `Min` or `Max`.
        gradient_predivide_factor: Divides the gradients before they are summed and multiplies the
            result afterwards, which avoids overflow. It is for `op=Average` only.
        num_groups: Deprecated. Pass `groups` instead.
        groups: In a TensorFlow graph, which gradients are reduced together: a number of groups, or
            a list of variables for each group. By default they are grouped by size.
        process_set: The ranks that train together. On any other rank, nothing is reduced.
        scale_local_gradients: Divides the gradients of local variables, which are not reduced, by
            the number of ranks.

    Returns:
        A tape that shares the recording of `gradtape`. Besides `gradient()`, it has
            `register_local_source()` and `get_local_and_global_gradients()`.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"expected a tf.GradientTape, but got {type(gradtape).__name__}")
    groups = checked_groups(groups, num_groups, TENSORS.key)
    options = Options(
        compression, op, gradient_predivide_factor, groups, sparse_as_dense, process_set
    )
    return DistributedTape(gradtape, Reduction(TENSORS, options, scale_local_gradients))


@as_written
def PartialDistributedGradientTape(  # noqa: N802
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compresses = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedTape:
    """Wrap a tape as `DistributedGradientTape()` does, but leave some layers' gradients local.

    Args:
        gradtape: A `tf.GradientTape`, before or after it has recorded.
        device_dense: Ignored. It is accepted for compatibility with Horovod.
        device_sparse: Ignored. It is accepted for compatibility with Horovod.
        compression: Shrinks the gradients for the transfer, as `Compression.fp16` does.
        sparse_as_dense: Converts sparse gradients to dense ones before they are reduced.
        op: How to combine the ranks' gradients: `Average`, `Sum`, `Adasum`, `Min` or `Max`.
        gradient_predivide_factor: Divides the gradients before they are summed and multiplies the
            result afterwards, which avoids overflow. It is for `op=Average` only.
        num_groups: Deprecated. Pass `groups` instead.
        groups: In a TensorFlow graph, which gradients are reduced together: a number of groups, or
            a list of variables for each group. By default they are grouped by size.
        process_set: The ranks that train together. On any other rank, nothing is reduced.
        local_layers: A layer or a list of layers whose variables each rank trains by itself.
        scale_local_gradients: Divides the gradients of local variables, which are not reduced, by
            the number of ranks.

    Returns:
        A tape that shares the recording of `gradtape`. Besides `gradient()`, it has
            `register_local_source()` and `get_local_and_global_gradients()`.
    """
    tape = DistributedGradientTape(
        gradtape,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    tape._reduction.local_layers = as_layers(local_layers)
    return tape
