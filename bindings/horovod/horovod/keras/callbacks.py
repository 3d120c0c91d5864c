from roundel.keras.callbacks import *  # noqa: F403
