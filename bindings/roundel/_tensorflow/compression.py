"""Halves the bytes of float32 tensors on their way, at the price of their precision."""

import tensorflow as tf

from roundel._compression import NarrowingCompressor, NoneCompressor


class _Narrowing(NarrowingCompressor):
    """The NarrowingCompressor for TensorFlow's tensors."""

    @staticmethod
    def is_float(tensor: tf.Tensor) -> bool:
        return bool(tensor.dtype.is_floating)

    @staticmethod
    def cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tensor, dtype)


class FP16Compressor(_Narrowing):
    """Sends floats as float16, whose largest value is 65504."""

    dtype = tf.float16


class BF16Compressor(_Narrowing):
    """Sends floats as bfloat16, which has float32's range and 8 significant bits."""

    dtype = tf.bfloat16


class Compression:
    """The values for `compression=`."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
