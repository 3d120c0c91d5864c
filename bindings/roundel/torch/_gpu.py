"""This rank's GPU, and PyTorch's streams on it."""

import contextlib
import warnings

import torch

from roundel import _core, _session, _start
from roundel._compat import torch as compat


def init(comm: _start.Comm = None, process_sets: _start.ProcessSets = None) -> None:
    """Start Roundel. Every rank must call this before any other call, unless it calls `prepare()`.

    Without a launcher, the job consists of this one process. On a host with GPUs, this also makes
    `device()` the current CUDA device.

    Args:
        comm: The launched processes that form the job, if not all of them: a list of their ranks,
            in the new order, or an mpi4py communicator.
        process_sets: Process sets to register. Pass the same ones on every rank.
    """
    # PyTorch's count of threads is not always OpenMP's.
    _start.start(comm, process_sets, torch.get_num_threads())
    # A job may have no use for a GPU that is full or unusable. If it has, that use will raise.
    with contextlib.suppress(RuntimeError):
        own = device()
        if own.type == "cuda":
            torch.cuda.set_device(own)


def device() -> torch.device:
    """Return this rank's GPU, or the CPU if it has none.

    A rank gets GPU number `local_rank()` among those that it sees, modulo their number. To use
    another one, make it current with `torch.cuda.set_device()` before the first collective on a GPU
    tensor.

    ```python
    hvd.init()
    model.to(hvd.device())
    ```
    """
    _core.placement()  # so that a call before init() fails with a GPU or without
    has_cuda = torch.version.cuda is not None and torch.cuda.is_available()
    ordinal = _core.choose_gpu() if has_cuda else None
    return torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)


def _stream_for_collective(ordinal: int) -> int:
    """Return the address of the current CUDA stream. The runtime asks for each GPU collective."""
    # Checked every time, since PyTorch or Roundel may start to use NCCL at any point.
    warnings_given = _session.current.warnings_given
    if "two NCCL users" not in warnings_given and _torch_has_nccl_group() and _core.uses_nccl():
        warnings_given.add("two NCCL users")
        warnings.warn(
            "torch.distributed has an NCCL process group, and Roundel uses NCCL too. They can "
            "deadlock if both have collectives in flight at once, as with DistributedDataParallel, "
            "FSDP or torch.nn.SyncBatchNorm. Use only one of the two, give torch.distributed the "
            "gloo backend, or call torch.cuda.synchronize() whenever you switch from one to the "
            "other.",
            RuntimeWarning,
            stacklevel=3,
        )
    if torch.are_deterministic_algorithms_enabled():
        _core.make_nccl_deterministic()
    return compat.stream_address(ordinal)


def _torch_has_nccl_group() -> bool:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    groups = compat.process_groups()
    return any(
        "cuda:nccl" in distributed.get_backend_config(group)
        and compat.backend_name_of(group, torch.device("cuda")) != "roundel"
        for group in groups
    )


_core.set_stream_source(_stream_for_collective)
