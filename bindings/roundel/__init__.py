"""Roundel trains one model on many processes. Import roundel.torch or roundel.numpy."""

from roundel._core import __version__

__all__ = ["__version__"]
