from roundel.torch import *  # noqa: F403
