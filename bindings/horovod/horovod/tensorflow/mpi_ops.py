from roundel.tensorflow import *  # noqa: F403

# isort: split
# In place of those above, which have other gradients.
from roundel._horovod.tensorflow import *  # noqa: F403
