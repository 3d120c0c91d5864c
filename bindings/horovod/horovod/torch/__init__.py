from horovod.torch.mpi_ops import *  # noqa: F403

# isort: split
# In place of the one above, which lacks the submodules.
import horovod.torch.elastic as elastic  # type: ignore[no-redef]  # noqa: F401
from horovod.torch import compression as compression
from horovod.torch import functions as functions
from horovod.torch import mpi_ops as mpi_ops
from horovod.torch import optimizer as optimizer
from horovod.torch import sync_batch_norm as sync_batch_norm
