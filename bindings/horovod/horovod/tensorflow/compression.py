from roundel._compression import Compressor, NoneCompressor
from roundel.tensorflow._compression import BF16Compressor, Compression, FP16Compressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
