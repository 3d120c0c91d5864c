"""The transformation for Optax."""

from typing import Any

from roundel._compression import Compresses, NoneCompressor, check_compression
from roundel._extras import require
from roundel._process_sets import ProcessSet, global_process_set
from roundel.jax._collectives import allreduce


def average_gradients(
    *, compression: Compresses = NoneCompressor, process_set: ProcessSet = global_process_set
) -> Any:
    """Return a transformation that averages gradients over the ranks, in one operation.

    Put it first, so that clipping and the like see the same values on every rank:
    `optax.chain(average_gradients(), optax.adam(1e-3))`.
    """
    require("optax", "average_gradients()")
    import optax

    check_compression(compression)
    return optax.stateless(
        lambda gradients, _: allreduce(
            gradients, name="average_gradients", compression=compression, process_set=process_set
        )
    )
