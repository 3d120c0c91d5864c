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
                f"{kind}: {label} is a {type(leaf).__name__}, and not an array of numbers. Send "
                "other objects with broadcast_object() or allgather_object()"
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
    """Combine the arrays of a pytree elementwise over all ranks, as one operation.

    It is differentiable for `Average` and `Sum`. An average of integers is truncated.

    ```python
    gradients = hvd.allreduce(jax.grad(loss)(params, batch))
    ```

    Args:
        tree: An array or a pytree of arrays, with the same shapes and dtypes on every rank.
        op: How to combine the ranks' values: `Average` (the default), `Sum`, `Min`, `Max`,
            `Product` or `Adasum`.
        name: Tells apart the collectives of different threads. Within a thread, all ranks must make
            their calls in the same order.
        compression: Shrinks the data for the transfer, as `Compression.fp16` does.
        prescale_factor: Multiplies each rank's input before the reduction.
        postscale_factor: Multiplies the result after the reduction.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        A pytree of the same structure, which is identical on every rank.

    Raises:
        jax.errors.JaxRuntimeError: The ranks disagree on a shape, a dtype or the arguments, or a
            rank has exited or is deadlocked. Under `jit` it is raised where the result is used.
    """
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
    """Send the arrays of a pytree from one rank to all the others, as one operation.

    ```python
    params = hvd.broadcast(params, root_rank=0)
    ```

    Args:
        tree: An array or a pytree of arrays and random keys, with the same shapes and dtypes on
            every rank.
        root_rank: The rank that sends. It is a global rank, even with a process set.
        name: Tells apart the collectives of different threads. Within a thread, all ranks must make
            their calls in the same order.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        A pytree of the same structure, with the root's values.
    """
    leaves = _Leaves(tree, Call.broadcast(root_rank, name or _NAME, process_set))
    return leaves.tree_of(run(leaves.call, leaves.arrays))  # type: ignore[no-any-return]


def allgather(
    tree: Tree, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Concatenate each array of a pytree over all ranks, along the first dimension.

    Args:
        tree: An array or a pytree of arrays. The number of rows may differ between ranks, except
            under `jit`, `grad` and other transformations.
        name: Tells apart the collectives of different threads. Within a thread, all ranks must make
            their calls in the same order.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        A pytree of the same structure, in which each array has all ranks' rows in rank order.
    """
    leaves = _Leaves(tree, Call.of("allgather", name or _NAME, process_set))
    call, arrays = leaves.call, leaves.arrays
    probe = jnp.zeros(()) + 0  # under jit, even this is a tracer
    is_traced = any(isinstance(one, jax.core.Tracer) for one in (probe, *arrays))
    gather = run if is_traced or not arrays else gather_now
    return leaves.tree_of(gather(call, arrays))  # type: ignore[no-any-return]
