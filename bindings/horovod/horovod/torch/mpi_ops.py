from roundel.torch import *  # noqa: F403

# isort: split
# In place of those above, which have other gradients.
from roundel._horovod.torch import *  # noqa: F403
