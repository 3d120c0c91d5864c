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
    """Return the reduction of every rank's value, in NumPy: the average, unless `op` is another."""
    op, own = resolve_op(average, op), on_host(value)
    if compression is not NoneCompressor:
        sent, context = compression.compress(keras.ops.convert_to_tensor(own))
        total = allreduce(sent, name, None, prescale_factor, postscale_factor, op)
        return on_host(compression.decompress(keras.ops.convert_to_tensor(total), context))[()]
    return roundel.numpy.allreduce(
        own, None, name, compression, op, prescale_factor, postscale_factor
    )[()]


def allgather(value: Any, name: str | None = None) -> Any:
    """Return every rank's rows in rank order, in NumPy."""
    return roundel.numpy.allgather(on_host(value), name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the value of `root_rank`, in NumPy."""
    return roundel.numpy.broadcast(on_host(value), root_rank, name)[()]


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Return this rank's rows of the reduction, in NumPy."""
    return roundel.numpy.reducescatter(on_host(value), name, op=op)
