"""Writes files in MNIST's format."""

import struct


def idx(array):
    """The bytes of an MNIST-format file, for a tensor or a NumPy array."""
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + bytes(array.flatten().tolist())
