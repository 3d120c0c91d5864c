"""An allgather outside any trace. It goes by way of the host, so no row count needs a program."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from roundel import _core
from roundel._compiled import Call
from roundel.jax._primitive import catch_up
from roundel.numpy._framework import FRAMEWORK as NUMPY


def gather_now(call: Call, arrays: list[jax.Array]) -> list[jax.Array]:
    """Each rank sends its row counts, and then the bytes of its arrays."""
    catch_up()
    owns = [np.array([len(array) for array in arrays], np.int64), *map(np.asarray, arrays)]
    packed = np.concatenate([own.reshape(-1).view(np.uint8) for own in owns])
    label = ", ".join(
        f"{label} {array.dtype}[{', '.join(['*', *map(str, array.shape[1:])])}]"
        for label, array in zip(call.labels, arrays, strict=True)
    )
    text = call.but(labels=[f"{label}, as bytes"]).text()
    try:
        pending = _core.start_call(text, [NUMPY.readable(packed, False)], None)
        pending.wait()
    except _core.CollectiveError as error:
        raise jax.errors.JaxRuntimeError(str(error)) from None
    blocks = np.split(NUMPY.adopt(pending, packed), np.cumsum(pending.rows_from())[:-1])
    by_rank = [_unpack(block, arrays) for block in blocks if len(block)]  # none from a joined rank
    return [jnp.asarray(np.concatenate(parts)) for parts in zip(*by_rank, strict=True)]


def _unpack(block: np.ndarray, likes: list[jax.Array]) -> list[np.ndarray]:
    counts = np.frombuffer(block, np.int64, len(likes))
    shapes = [(count, *like.shape[1:]) for count, like in zip(counts, likes, strict=True)]
    sizes = [math.prod(shape) * like.itemsize for shape, like in zip(shapes, likes, strict=True)]
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=counts.nbytes))
    return [
        block[begin:end].view(like.dtype).reshape(shape)
        for (begin, end), shape, like in zip(spans, shapes, likes, strict=True)
    ]
