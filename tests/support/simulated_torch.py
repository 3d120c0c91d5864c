"""Plays PyTorch's CUDA on the simulated GPU, in a Job that has `simulates_gpus`.

Inside `on_gpu()`, every tensor tells Roundel that it is on the current GPU, and every PyTorch
operation first waits for the current stream, as a kernel would. Its memory is the host's, which the
simulation reads and writes from its streams' threads.
"""

import contextlib
import ctypes
import functools
import os
import threading
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p, py_object
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support.dispatch import pass_to_back_end

_SIGNATURES = {
    "set_device": (c_int, c_int),
    "current_device": (c_int,),
    "device_count": (c_int,),
    "new_stream": (c_void_p,),
    "synchronize": (None, c_void_p),
    "synchronize_device": (None,),
    "wait_stream": (None, c_void_p, c_void_p),
    "launch": (None, c_void_p, c_void_p),
    "is_capturing": (c_bool, c_void_p),
    "begin_capture": (c_void_p, c_void_p),
    "end_capture": (c_bool, c_void_p),
    "replay": (None, c_void_p, c_void_p),
    "destroy_graph": (None, c_void_p),
    "copy": (None, c_void_p, c_void_p, c_void_p, c_size_t),
    "delay": (None, c_void_p, c_int),
    "hold": (c_void_p, c_void_p),
    "release": (None, c_void_p),
    "cut_off": (None,),
    "nccl_calls": (c_int,),
    "sent_bytes": (c_size_t,),
    "nccl_algorithm": (c_char_p,),
    "violations": (c_char_p,),
    "contexts": (c_char_p,),
}


class _Simulation:
    """The functions of simulated_gpu/preload.cpp."""

    def __getattr__(self, name):
        function = getattr(ctypes.CDLL(None), f"simulated_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function


gpu = _Simulation()
_thread = threading.local()
_kept_blocks = []


class Stream:
    """As a context manager, it is the current one."""

    def __init__(self, address=None):
        self.cuda_stream = gpu.new_stream() if address is None else address

    def wait_stream(self, other):
        gpu.wait_stream(self.cuda_stream, other.cuda_stream)

    def record_event(self):
        """A stream of its own serves as one."""
        event = Stream()
        event.wait_stream(self)
        return event

    wait_event = wait_stream

    def write_late(self, tensor, values):
        """Queue a slow copy. Keep `values` until it is done."""
        gpu.delay(self.cuda_stream, 30)
        gpu.copy(self.cuda_stream, tensor.data_ptr(), values.data_ptr(), tensor.nbytes)

    @contextlib.contextmanager
    def held(self):
        gate = gpu.hold(self.cuda_stream)
        try:
            yield
        finally:
            gpu.release(gate)

    def __enter__(self):
        self._before, _thread.stream = current_stream(), self

    def __exit__(self, *_error):
        _thread.stream = self._before


def current_stream(_device=None):
    return getattr(_thread, "stream", None) or Stream(0)


def _ordinal_of(tensor):
    return getattr(tensor, "simulated_ordinal", max(gpu.current_device(), 0))


def _move_to_gpu(dltensor, tensor):
    (c_int * 2).from_address(dltensor + 8)[:] = 2, _ordinal_of(tensor)
    # CUDA's allocator reuses a freed block in stream order, but the host's would do so at once.
    # A tensor over a NumPy array is left out, so that a test can watch when it is freed.
    if tensor.untyped_storage().resizable():
        _kept_blocks.append(tensor.untyped_storage())


capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_TABLE_NAME = b"dlpack_exchange_api"
_Export = ctypes.PYFUNCTYPE(c_int, py_object, c_void_p)


@functools.cache
def _exchange_table():
    """PyTorch's own, but for the device that its borrowed export reports."""
    address = capsule_pointer(torch.Tensor.__dlpack_c_exchange_api__, _TABLE_NAME)
    table = (c_void_p * 7)(*ctypes.cast(address, POINTER(c_void_p))[:7])
    export = _Export(table[5])

    @_Export
    def export_as_gpu(tensor, out):
        status = export(tensor, out)
        _move_to_gpu(out, tensor)
        return status

    table[5] = ctypes.cast(export_as_gpu, c_void_p)
    return _new_capsule(table, _TABLE_NAME, None), table, export_as_gpu


def _export_capsule(tensor, **_options):
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    _move_to_gpu(capsule_pointer(capsule, b"dltensor"), tensor)
    return capsule


class InStreamOrder(TorchDispatchMode):
    """It holds for one thread."""

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if function.namespace == "c10d":
            return pass_to_back_end(self, function, args, kwargs)
        launches_nothing = function.is_view or "empty" in function.__name__
        stream = current_stream().cuda_stream
        if not launches_nothing and gpu.is_capturing(stream):
            return _capture(stream, function, args, kwargs or {})
        if not launches_nothing:
            gpu.synchronize(stream)
        return function(*args, **(kwargs or {}))


_captured_kernels = []  # with their tensors, as a graph's pool of memory has


def _tensors_in(results):
    return [one for one in tree_leaves(results) if isinstance(one, torch.Tensor)]


def _capture(stream, function, args, kwargs):
    """Leave the operation to the replays. It runs now only to learn the shapes of its results."""
    if function.namespace == "profiler":
        return function(*args, **kwargs)
    is_in_place = function._schema.is_mutable
    if is_in_place:
        results = kwargs.get("out", args[0]) if function._schema.returns else None
    else:
        # On copies, since batch norm changes its statistics although its schema does not say so.
        results = function(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs)
        if isinstance(results, bool | int | float):
            raise RuntimeError("operation not permitted when stream is capturing")
    outputs = [] if is_in_place else _tensors_in(results)
    # These aliases have version counters of their own, since a replay changes none.
    args, kwargs, outputs = tree_map_only(
        torch.Tensor, lambda one: one.data, (args, kwargs, outputs)
    )

    @ctypes.CFUNCTYPE(None)
    def kernel():
        found = _tensors_in(function(*args, **kwargs))
        for output, value in zip(outputs, found, strict=not is_in_place):
            output.copy_(value)

    _captured_kernels.append(kernel)
    gpu.launch(stream, kernel)
    return results


class CUDAGraph:
    """Its methods are those of torch.cuda's. `on_gpu()` has Roundel follow it."""

    def capture_begin(self):
        self._graph = gpu.begin_capture(current_stream().cuda_stream)

    def capture_end(self):
        if not gpu.end_capture(self._graph):
            raise RuntimeError("capturing stream has unjoined work")

    def replay(self):
        gpu.replay(self._graph, current_stream().cuda_stream)

    def reset(self):
        gpu.destroy_graph(self._graph)


@contextlib.contextmanager
def capturing(graph):
    """As torch.cuda.graph()."""
    gpu.synchronize_device()
    with Stream():
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


@functools.cache
def _follow_graphs():
    from roundel.torch import _graphs

    _graphs.follow(CUDAGraph)


def _copy_to_list(tensor, tolist=torch.Tensor.tolist):
    """tolist() of a GPU tensor waits for a copy. Of these it reads memory, unseen by any mode."""
    if gpu.is_capturing(current_stream().cuda_stream):
        raise RuntimeError("operation not permitted when stream is capturing")
    gpu.synchronize(current_stream().cuda_stream)
    return tolist(tensor)


@contextlib.contextmanager
def with_cuda():
    """Only the calls that choose a GPU."""
    with (
        mock.patch.object(torch.version, "cuda", "13.0"),
        mock.patch.object(torch.cuda, "is_available", return_value=gpu.device_count() > 0),
        mock.patch.object(torch.cuda, "set_device", lambda device: gpu.set_device(device.index)),
    ):
        yield


@contextlib.contextmanager
def on_gpu():
    """Also a decorator. SIMULATED_EXPORT=capsule plays a PyTorch that has no exchange table."""
    import roundel.torch as hvd
    from roundel._compat import torch as compat

    with with_cuda():
        hvd.init()
    _follow_graphs()
    has_table = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
    has_table &= os.environ.get("SIMULATED_EXPORT") != "capsule"
    replacements = [
        (torch.Tensor, "__dlpack_c_exchange_api__", _exchange_table()[0] if has_table else None),
        (torch.Tensor, "__dlpack__", _export_capsule),
        (torch.Tensor, "is_cuda", True),
        (torch.Tensor, "get_device", _ordinal_of),
        (torch.Tensor, "tolist", _copy_to_list),
        (torch.Tensor, "record_stream", lambda _tensor, _stream: None),
        (torch.cuda, "current_stream", current_stream),
        (torch.cuda, "CUDAGraph", CUDAGraph),
        (torch.cuda, "graph", capturing),
        (compat, "stream_address", lambda _: current_stream().cuda_stream),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(InStreamOrder())
        yield
    assert gpu.violations() == b""
