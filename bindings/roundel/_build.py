"""Horovod's queries for which back ends were built, and which are in use."""

from roundel import _core, _start

__all__ = [
    "ccl_built",
    "cuda_built",
    "ddl_built",
    "gloo_built",
    "gloo_enabled",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rocm_built",
]


def mpi_built() -> bool:
    """Return `True`, since every build of Roundel can load MPI."""
    return True


def mpi_enabled() -> bool:
    """Return whether this job runs on MPI. It is `False` before the first `init()`."""
    return _start.has_started and _core.has_mpi()


def mpi_threads_supported() -> bool:
    """Return whether the program may call MPI itself while collectives are in flight."""
    return _core.mpi_allows_all_threads()


def cuda_built() -> bool:
    """Return whether this build of Roundel supports GPU tensors."""
    return _core.has_cuda()


def nccl_built() -> int:
    """Return the version of the NCCL that Roundel would use, such as 22809, or 0 if it has none."""
    return _core.nccl_version()


def ccl_built() -> bool:
    """Return `False`, since Roundel has no oneCCL back end."""
    return False


def ddl_built() -> bool:
    """Return `False`, since Roundel has no IBM DDL back end."""
    return False


def gloo_built() -> bool:
    """Return `False`, since Roundel has no Gloo back end."""
    return False


def gloo_enabled() -> bool:
    """Return `False`, since Roundel never runs on Gloo."""
    return False


def rocm_built() -> bool:
    """Return `False`, since Roundel does not support AMD GPUs."""
    return False
