"""The collectives' public forms. Each takes a pytree, and is one operation."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from roundel._basics import Average
from roundel._compiled import DTYPES, Call
from roundel._compression import Compresses, NoneCompressor, with_compression
from roundel._process_sets import ProcessSet, global_process_set
from roundel.jax._primitive import run
from roundel.jax._ragged import gather_now

Tree = TypeVar("Tree")

# JAX's calls come in one order, so one name serves for all. Unnamed, they would share a count with
# NumPy's unnamed calls, which do not wait for JAX's asynchronous dispatch.
_NAME = "jax"


class _Leaves:
    """A pytree's arrays, and the structure to rebuild it. A random key is sent as its integers."""

    def __init__(self, tree: Any, call: Call) -> None:
        pairs, self._structure = jax.tree_util.tree_flatten_with_path(tree)
        self._originals = [leaf for _, leaf in pairs]
        labels = [jax.tree_util.keystr(path) or "the array" for path, _ in pairs]
        self.call = call.but(labels=labels)
        self.arrays = [self._array(*pair) for pair in zip(labels, self._originals, strict=True)]

    def tree_of(self, arrays: list[jax.Array]) -> Any:
        return jax.tree.unflatten(
            self._structure,
            [
                jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
                if _is_key(leaf)
                else array
                for array, leaf in zip(arrays, self._originals, strict=True)
            ],
        )

    def _array(self, label: str, leaf: Any) -> jax.Array:
        kind = self.call.kind
        if _is_key(leaf) and kind == "allreduce":
            raise TypeError(f"allreduce: {label} is a random key, which cannot be reduced")
        if _would_overflow(leaf):
            raise ValueError(
                f"{kind}: {label} does not fit into JAX's 32 bits; send it with roundel.numpy, or "
                "turn on jax_enable_x64"
            )
        try:
            array = jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf)
        except TypeError:
            raise TypeError(
                f"{kind}: {label} is a {type(leaf).__name__}, and no array of numbers"
            ) from None
        if array.dtype.name not in DTYPES:
            raise TypeError(f"{kind}: {label} has dtype {array.dtype}, which cannot be sent")
        if kind == "allgather" and jnp.ndim(leaf) == 0:
            raise ValueError(f"allgather: {label} is 0-d and has no rows; reshape it to 1-d")
        return array


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _would_overflow(leaf: Any) -> bool:
    if not isinstance(leaf, int | np.ndarray | np.generic):
        return False
    given = np.asarray(leaf)
    if given.dtype.kind not in "iu":
        return False
    return not np.array_equal(given, given.astype(jax.dtypes.canonicalize_dtype(given.dtype)))


def allreduce(
    tree: Tree,
    *,
    op: int = Average,
    name: str | None = None,
    compression: Compresses = NoneCompressor,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Return the reduction of every rank's arrays: the average, unless `op` says otherwise."""
    call = Call.of("allreduce", name or _NAME, process_set)
    call = call.reducing(op, prescale_factor, postscale_factor)
    leaves = _Leaves(tree, call.but(is_compressed=compression is not NoneCompressor))
    totals = with_compression(compression, leaves.arrays, lambda sent: run(leaves.call, sent))
    return leaves.tree_of(totals)  # type: ignore[no-any-return]


def broadcast(
    tree: Tree,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Return the arrays of `root_rank`, which is a global rank."""
    leaves = _Leaves(tree, Call.broadcast(root_rank, name or _NAME, process_set))
    return leaves.tree_of(run(leaves.call, leaves.arrays))  # type: ignore[no-any-return]


def allgather(
    tree: Tree, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Return every rank's rows of each array, in rank order.

    The row counts may differ between ranks, except under `jit`, `grad` and the like.
    """
    leaves = _Leaves(tree, Call.of("allgather", name or _NAME, process_set))
    call, arrays = leaves.call, leaves.arrays
    probe = jnp.zeros(()) + 0  # under jit, even this is a tracer
    is_traced = any(isinstance(one, jax.core.Tracer) for one in (probe, *arrays))
    gather = run if is_traced or not arrays else gather_now
    return leaves.tree_of(gather(call, arrays))  # type: ignore[no-any-return]
