"""Calls the custom call for GPUs as XLA would, with tensors on the simulated GPU."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, addressof, c_char_p, c_int64, c_void_p

from roundel import _core
from support.simulated_torch import capsule_pointer

_FLOAT32 = 11


def call_on_gpu(call, inputs, outputs, stream):
    """Returns the error's message, or None. Each struct of xla_abi.hpp is a row of 8-byte words."""
    kept, errors = [], []

    def words(*values):
        kept.append((c_int64 * len(values))(*values))
        return addressof(kept[-1])

    def buffers(tensors):
        each = [
            words(0, 0, _FLOAT32, one.data_ptr(), one.ndim, words(*one.shape)) for one in tensors
        ]
        return 0, 0, 1 + len(each), 0, words(0, *each)  # the first is the token

    @CFUNCTYPE(c_void_p, POINTER(c_char_p))
    def create_error(arguments):
        errors.append(arguments[2].decode())
        return 1

    @CFUNCTYPE(c_void_p, POINTER(c_void_p))
    def get_stream(arguments):
        arguments[3] = stream.cuda_stream

    def address(pointer):
        return ctypes.cast(pointer, c_void_p).value

    text = call.text().encode()
    api = words(*[0] * 6, address(create_error), 0, 0, 0, address(get_stream))
    attributes = 0, 0, 1, 0, 0, words(words(address(c_char_p(text)), len(text)))
    frame = words(0, 0, api, 0, 0, *buffers(inputs), *buffers(outputs), *attributes)
    handler = CFUNCTYPE(c_void_p, c_void_p)(capsule_pointer(_core.xla_handler(True), None))
    return errors[0] if handler(frame) else None
