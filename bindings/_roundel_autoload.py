"""The entry points by which PyTorch finds Roundel.

They stand outside the package, so that a program which has no use for it loads no more.
"""

import contextlib
import os
import sys


def run() -> None:
    """Under `roundel run`, get ready for a script that has never heard of Roundel.

    `import torch` calls this in every program, from PyTorch 2.5 on.
    """
    # If Roundel is there already, it may be what is importing PyTorch.
    if "_ROUNDEL_SUPERVISOR" in os.environ and "roundel" not in sys.modules:
        with contextlib.suppress(ImportError):  # which is for a script that wants Roundel to see
            register_backend()


def register_backend() -> None:
    """torch.distributed calls this when it is first asked for "roundel"."""
    import roundel.torch  # noqa: F401
