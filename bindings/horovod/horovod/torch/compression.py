from roundel._compression import Compressor, NoneCompressor
from roundel.torch._compression import Compression, FP16Compressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
