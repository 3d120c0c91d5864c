from roundel.tensorflow import *  # noqa: F403
