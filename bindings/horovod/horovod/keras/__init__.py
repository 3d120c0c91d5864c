from roundel.keras import *  # noqa: F403
from roundel.keras import __getattr__ as __getattr__

# isort: split
# In place of the one above, which cannot be imported by this name.
import horovod.keras.callbacks as callbacks  # type: ignore[no-redef]  # noqa: F401
from roundel._horovod.keras import DistributedOptimizer as DistributedOptimizer
