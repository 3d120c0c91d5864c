"""NumPy arrays as the collectives see them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel import _core
from roundel._calls import Framework

Array = NDArray[Any]


def _exported(array: Array) -> object:
    # ml_dtypes' bfloat16 has neither a DLPack export nor a buffer format.
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return array.view(np.uint16), "bfloat16"
    return array


def _has_odd_strides(array: Array) -> bool:
    """Whether a stride is no whole number of elements, as in a field of a record array."""
    return not array.flags.c_contiguous and any(stride % array.itemsize for stride in array.strides)


class _NumPy:
    """The Framework for NumPy arrays."""

    def readable(self, tensor: Array, outlives_call: bool) -> object:
        array = np.asarray(tensor)
        return _exported(array.copy() if _has_odd_strides(array) else array)

    def writable(self, tensor: Array, outlives_call: bool) -> object:
        if not isinstance(tensor, np.ndarray):
            raise TypeError(f"only an array can be changed in place, not {type(tensor).__name__}")
        if _has_odd_strides(tensor):
            raise ValueError(
                "the array's strides are not whole elements, as in a field of a record array, so "
                "it cannot be changed in place; copy it first"
            )
        return _exported(tensor)

    def empty_like(self, tensor: Array) -> Array:
        return np.empty_like(tensor, subok=False)

    def empty_share(self, tensor: Array, process_set: object) -> None:
        return None

    def adopt(self, work: _core.Work, like: Array) -> Array:
        flat = np.frombuffer(work.host_result(), np.asarray(like).dtype)
        return flat.reshape(work.result_shape())

    def int32_vector(self, values: list[int], beside: object) -> Array:
        return np.array(values, np.int32)


FRAMEWORK: Framework[Array] = _NumPy()
