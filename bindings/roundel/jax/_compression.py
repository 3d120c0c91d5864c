"""Halves the bytes of float32 tensors on their way, at the price of their precision."""

import jax
import jax.numpy as jnp

from roundel._compression import NarrowingCompressor, NoneCompressor


class _Narrowing(NarrowingCompressor):
    """The NarrowingCompressor for JAX's arrays."""

    @staticmethod
    def is_float(tensor: jax.Array) -> bool:
        return jnp.issubdtype(tensor.dtype, jnp.floating)

    @staticmethod
    def cast(tensor: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
        return tensor.astype(dtype)


class FP16Compressor(_Narrowing):
    """Sends floats as float16, whose largest value is 65504."""

    dtype = jnp.float16


class BF16Compressor(_Narrowing):
    """Sends floats as bfloat16, which has float32's range and 8 significant bits."""

    dtype = jnp.bfloat16


class Compression:
    """The values for `compression=`."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
