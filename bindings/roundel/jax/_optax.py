"""The Optax transformation that averages gradients over the ranks."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from roundel._compression import Compresses, NoneCompressor, check_compression
from roundel._extras import require
from roundel._process_sets import ProcessSet, global_process_set
from roundel.jax._collectives import allreduce

# What Optax gives to those transformations that look at the loss.
_LOSS_ARGUMENTS = "value", "grad", "value_fn"


def average_gradients(
    optimizer: Any = None,
    *,
    name: str = "average_gradients",
    compression: Compresses = NoneCompressor,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Wrap an Optax optimizer so that it gets the gradients' average over all ranks.

    The optimizer's state keeps its structure. The `value`, `grad` and `value_fn` arguments of
    `update()` are averaged too, so L-BFGS and `reduce_on_plateau` work.

    ```python
    optimizer = hvd.average_gradients(optax.adam(1e-3))
    updates, state = optimizer.update(gradients, state)
    ```

    Args:
        optimizer: An Optax optimizer. With `None`, the result only averages, and belongs first in
            an `optax.chain()`.
        name: Tells apart the collectives of different threads. Within a thread, all ranks must make
            their calls in the same order.
        compression: Shrinks the gradients for the transfer, as `Compression.fp16` does.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        An `optax.GradientTransformationExtraArgs`.
    """
    require("optax", "average_gradients()")
    import optax

    check_compression(compression)
    if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps | None):
        raise TypeError(f"expected an optimizer such as optax.adam(1e-3), but got {optimizer!r}")
    inner = optax.with_extra_args_support(optax.identity() if optimizer is None else optimizer)
    average = functools.partial(_average, name=name, process_set=process_set)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        given = [key for key in _LOSS_ARGUMENTS if key in extra]
        if given and optimizer is None:
            raise ValueError(
                f"average_gradients() without an optimizer cannot average {given[0]}= for the "
                "rest of the chain, so the ranks' weights would drift apart. Write "
                "average_gradients(optimizer), which averages that argument too"
            )
        extra |= average({key: extra[key] for key in given if key != "value_fn"})
        if "value_fn" in given:
            extra["value_fn"] = _averaged(average, extra["value_fn"])
        return inner.update(average(gradients, compression=compression), state, params, **extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _average(tree: Any, **options: Any) -> Any:
    """Average a tree, but for leaves of dtype float0: the gradients of integers, with no values."""

    def is_empty(leaf: Any) -> bool:
        return bool(getattr(leaf, "dtype", None) == jax.dtypes.float0)

    means = allreduce(jax.tree.map(lambda leaf: None if is_empty(leaf) else leaf, tree), **options)
    return jax.tree.map(lambda leaf, mean: leaf if is_empty(leaf) else mean, tree, means)


def _averaged(average: Callable[[Any], Any], loss: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a loss function so that its value and its derivative are averages over the ranks.

    The weights are equal already. They are averaged only so that the derivative is.
    """

    @functools.wraps(loss)  # Optax reads the signature
    def mean_loss(params: Any, *arguments: Any, **options: Any) -> Any:
        return average(loss(average(params), *arguments, **options))

    return mean_loss
