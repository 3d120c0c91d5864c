"""Roundel trains one model on many processes. Import roundel.torch or roundel.numpy."""

from roundel._core import __version__
from roundel._launch import run
from roundel._objective import Objective

__all__ = ["Objective", "__version__", "run"]
