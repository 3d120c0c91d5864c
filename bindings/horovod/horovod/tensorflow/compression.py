from roundel._compression import Compressor, NoneCompressor
from roundel._tensorflow.compression import Compression, FP16Compressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
