"""Halves the bytes of float32 tensors on their way, at the price of their precision."""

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
    """The values for `compression=`."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
