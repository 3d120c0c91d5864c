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
    """Always true."""
    return True


def mpi_enabled() -> bool:
    """From the first `init` on, whether the job has an MPI world that the program could use."""
    return _start.has_started and _core.has_mpi()


def mpi_threads_supported() -> bool:
    """Whether the program may call MPI too, as through mpi4py, while collectives are in flight."""
    return _core.mpi_allows_all_threads()


def cuda_built() -> bool:
    """Whether this build can send GPU tensors."""
    return _core.has_cuda()


def nccl_built() -> int:
    """The version of the NCCL that would be used, such as 22809, or 0 if there is none."""
    return _core.nccl_version()


def _never() -> bool:
    """Always false: Roundel has no such back end."""
    return False


ccl_built = ddl_built = gloo_built = gloo_enabled = rocm_built = _never
