"""Roundel trains one model on many processes. Import roundel.torch or roundel.numpy."""

try:
    from roundel._core import __version__
except ImportError as error:
    if not any(word in str(error) for word in ("libmpi", "symbol: ompi_", "symbol: MPI_")):
        raise
    raise ImportError(
        f"Roundel cannot load the MPI that it was built with ({error}). Load that one's module, or "
        "install it. To build Roundel for another MPI, put that one's mpicxx first on the PATH, "
        "and in Roundel's source folder run: pip install --force-reinstall --no-deps "
        "--no-cache-dir ."
    ) from None
from roundel._launch import run
from roundel._objective import Objective

__all__ = ["Objective", "__version__", "run"]
