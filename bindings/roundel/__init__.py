"""Roundel trains one model on many processes. Import roundel.torch or roundel.numpy."""

from roundel._core import __version__
from roundel._launch import run

__all__ = ["__version__", "run"]
