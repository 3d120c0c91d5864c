"""An allgather outside any trace, through the host, so that new row counts compile nothing."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from roundel import _core
from roundel._compiled import Call
from roundel.jax._primitive import wait_for_dispatched
from roundel.numpy._framework import FRAMEWORK as NUMPY


def gather_now(call: Call, arrays: list[jax.Array]) -> list[jax.Array]:
    """Gather arrays whose row counts may differ. Each rank sends its counts, and then its bytes."""
    wait_for_dispatched()
    owns = [np.array([len(array) for array in arrays], np.int64), *map(np.asarray, arrays)]
    packed = np.concatenate([own.reshape(-1).view(np.uint8) for own in owns])
    label = ", ".join(
        f"{label} {array.dtype}[{', '.join(['*', *map(str, array.shape[1:])])}]"
        for label, array in zip(call.labels, arrays, strict=True)
    )
    text = call.but(labels=[f"{label}, as bytes"]).text()
    try:
        work = _core.start_call(text, [NUMPY.readable(packed, False)])
        work.wait()
    except _core.CollectiveError as error:
        raise jax.errors.JaxRuntimeError(str(error)) from None
    blocks = np.split(NUMPY.adopt(work, packed), np.cumsum(work.rows_from())[:-1])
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
