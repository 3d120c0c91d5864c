"""Roundel trains one model on many processes.

This package has `run()`, which starts a job from Python, and `Objective`, which sums a function
over all ranks. For everything else, import the module of your framework: `roundel.torch`,
`roundel.tensorflow`, `roundel.keras`, `roundel.jax`, `roundel.numpy`, `roundel.lightning` or
`roundel.fastai`.
"""

from roundel._core import __version__
from roundel._launch import run
from roundel._objective import Objective

__all__ = ["Objective", "__version__", "run"]
