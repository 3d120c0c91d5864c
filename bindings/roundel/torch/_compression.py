"""Halves the bytes of float32 tensors on their way, at the price of their precision."""

import torch

from roundel._compression import Compressor, NoneCompressor


class _CastingCompressor(Compressor):
    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: torch.dtype) -> torch.Tensor:
        return tensor.to(ctx)


class FP16Compressor(_CastingCompressor):
    """Sends floats as float16, whose largest value is 65504."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        return (tensor.half() if tensor.is_floating_point() else tensor), tensor.dtype


class BF16Compressor(_CastingCompressor):
    """Sends floats as bfloat16, which has float32's range and 8 significant bits."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        return (tensor.bfloat16() if tensor.is_floating_point() else tensor), tensor.dtype


class Compression:
    """The values for `compression=`."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
