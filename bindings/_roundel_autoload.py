"""Is called by `import torch` in every program, from PyTorch 2.5 on.

It stands outside the package, so that a program which `roundel run` has not started loads no more.
"""

import contextlib
import os
import sys


def run() -> None:
    """Keep the TCPStore of a rank on loopback, even if its script has never heard of Roundel."""
    # If Roundel is there already, it may be what is importing PyTorch.
    if "_ROUNDEL_SUPERVISOR" in os.environ and "roundel" not in sys.modules:
        with contextlib.suppress(ImportError):  # which is for a script that wants Roundel to see
            import roundel.torch  # noqa: F401
