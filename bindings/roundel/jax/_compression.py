"""Compressors that send floats in 16 bits, which halves the traffic of float32 tensors."""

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
    """The choices for `compression=`, which trade precision for less traffic.

    Floats are cast before they are sent, and cast back afterwards. Other dtypes are unchanged.

    Attributes:
        none: Sends tensors as they are.
        fp16: Sends floats as float16, which overflows above 65504.
        bf16: Sends floats as bfloat16, which has the range of float32 but fewer digits.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
