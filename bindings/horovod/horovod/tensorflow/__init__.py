from horovod.tensorflow import compression as compression
from horovod.tensorflow import functions as functions
from horovod.tensorflow import mpi_ops as mpi_ops
from horovod.tensorflow.mpi_ops import *  # noqa: F403
from roundel.tensorflow import __getattr__ as __getattr__
