"""horovod.keras has fewer arguments here than horovod.tensorflow.keras, and so other places."""

from typing import Any

import roundel.keras

_SHARED_PLACES = 8  # up to op


def DistributedOptimizer(*arguments: Any, **options: Any) -> Any:  # noqa: N802
    """See `roundel.keras.DistributedOptimizer`. After `op` come `num_groups` and `groups`."""
    shared, own = arguments[:_SHARED_PLACES], arguments[_SHARED_PLACES:]
    if len(own) > 2:
        raise TypeError("DistributedOptimizer() takes the arguments after groups by name only")
    grouping = dict(zip(("num_groups", "groups"), own, strict=False))
    return roundel.keras.DistributedOptimizer(*shared, **grouping, **options)  # type: ignore[misc]
