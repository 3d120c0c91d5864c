"""Horovod's names for Roundel. No module here has anything but aliases."""

from horovod.runner import run
from roundel._horovod import VERSION

__version__ = VERSION
__all__ = ["__version__", "run"]
