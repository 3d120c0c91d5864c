"""Collectives on plain values, with the arguments that they have in Horovod's Keras module."""

from typing import Any

import keras

import roundel.numpy
from roundel._basics import Average
from roundel._compression import Compresses, NoneCompressor
from roundel._options import resolve_op
from roundel.keras._weights import on_host


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Compresses = NoneCompressor,
) -> Any:
    """Combine a value elementwise over all ranks, and give every rank the result.

    ```python
    mean_score = hvd.allreduce(score)
    ```

    Args:
        value: A number, a NumPy array or a tensor.
        name: Matches this call with the other ranks' calls of the same name, in any order. Unnamed
            calls are matched in the order in which they are made.
        average: Deprecated. Pass `op=Average` or `op=Sum` instead.
        prescale_factor: Multiplies each rank's input before the reduction.
        postscale_factor: Multiplies the result after the reduction.
        op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
            `Product` or `Adasum`.
        compression: Shrinks the data for the transfer, as `Compression.fp16` does.

    Returns:
        A NumPy array or scalar, which is identical on every rank.
    """
    op, own = resolve_op(average, op), on_host(value)
    if compression is not NoneCompressor:
        sent, context = compression.compress(keras.ops.convert_to_tensor(own))
        total = allreduce(sent, name, None, prescale_factor, postscale_factor, op)
        return on_host(compression.decompress(keras.ops.convert_to_tensor(total), context))[()]
    return roundel.numpy.allreduce(
        own, None, name, compression, op, prescale_factor, postscale_factor
    )[()]


def allgather(value: Any, name: str | None = None) -> Any:
    """Concatenate the values of all ranks along the first dimension, in rank order.

    Args:
        value: An array or a tensor. Only the first dimension may differ between ranks.
        name: Matches this call with the other ranks' calls of the same name, in any order. Unnamed
            calls are matched in the order in which they are made.

    Returns:
        A NumPy array with the rows of all ranks.
    """
    return roundel.numpy.allgather(on_host(value), name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Send a value from one rank to all the others.

    Args:
        value: A number, a NumPy array or a tensor. Its shape and dtype must be the same on every
            rank.
        root_rank: The rank that sends.
        name: Matches this call with the other ranks' calls of the same name, in any order. Unnamed
            calls are matched in the order in which they are made.

    Returns:
        The root's value, as a NumPy array or scalar.
    """
    return roundel.numpy.broadcast(on_host(value), root_rank, name)[()]


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Combine a value over all ranks, and give each rank its own slice of the rows.

    If the rows do not divide evenly, the first ranks get one more than the others.

    Args:
        value: An array or a tensor, with the same shape and dtype on every rank.
        name: Matches this call with the other ranks' calls of the same name, in any order. Unnamed
            calls are matched in the order in which they are made.
        op: How to combine the ranks' values: `Average`, `Sum`, `Min`, `Max` or `Product`.

    Returns:
        A NumPy array with this rank's rows of the result.
    """
    return roundel.numpy.reducescatter(on_host(value), name, op=op)
