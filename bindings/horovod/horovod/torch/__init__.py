from roundel.torch import *  # noqa: F403

# isort: split
import horovod.torch.elastic as elastic  # in place of the one above, since it has submodules
from horovod.torch import compression as compression
from horovod.torch import functions as functions
from horovod.torch import mpi_ops as mpi_ops
from horovod.torch import optimizer as optimizer
from horovod.torch import sync_batch_norm as sync_batch_norm
