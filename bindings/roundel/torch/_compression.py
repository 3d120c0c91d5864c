"""Compressors that send floating-point tensors in 16 bits, trading precision for bandwidth."""

import torch

from roundel._compression import NarrowingCompressor, NoneCompressor


class _Narrowing(NarrowingCompressor):
    """The NarrowingCompressor for PyTorch's tensors."""

    @staticmethod
    def is_float(tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point()

    @staticmethod
    def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(dtype)


class FP16Compressor(_Narrowing):
    """Sends floats as float16, whose largest value is 65504."""

    dtype = torch.float16


class BF16Compressor(_Narrowing):
    """Sends floats as bfloat16, which has float32's range and 8 significant bits."""

    dtype = torch.bfloat16


class Compression:
    """The values for the `compression=` argument of `allreduce()` and `DistributedOptimizer`.

    A compressed tensor is converted to a 16-bit type for the transfer and back afterwards, which
    halves the traffic for float32. Integer tensors are sent as they are.

    Attributes:
        none: Sends tensors unchanged. This is the default.
        fp16: Sends floats as float16, whose largest value is 65504.
        bf16: Sends floats as bfloat16, which has the range of float32 and 8 significant bits.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
