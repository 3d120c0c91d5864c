"""The path under which version 1 elastic commits and users' pickles name these classes."""

from roundel._tensorflow.compression import BF16Compressor, Compression, FP16Compressor

__all__ = ["BF16Compressor", "Compression", "FP16Compressor"]
