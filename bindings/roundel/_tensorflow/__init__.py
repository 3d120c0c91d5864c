"""The collectives and the gradient tape for TensorFlow.

roundel.tensorflow exports them. They are kept apart from it because roundel.keras is built on
them, while roundel.tensorflow also exports parts of roundel.keras.
"""

from roundel import _extras
from roundel._metrics import average_metric

_extras.require("tensorflow", "roundel.tensorflow")

from roundel._tensorflow import gradients as gradients  # registers them with TensorFlow
from roundel._tensorflow.compression import Compression
from roundel._tensorflow.job import init

__all__ = ["Compression", "average_metric", "init"]
