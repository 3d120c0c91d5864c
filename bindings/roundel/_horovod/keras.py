"""The DistributedOptimizer of horovod.keras, which has fewer positional arguments than ours."""

from typing import Any

import roundel.keras

_SHARED_ARGUMENTS = 8  # up to op


def DistributedOptimizer(*arguments: Any, **options: Any) -> Any:  # noqa: N802
    """See `roundel.keras.DistributedOptimizer`. After `op` come `num_groups` and `groups`."""
    shared, own = arguments[:_SHARED_ARGUMENTS], arguments[_SHARED_ARGUMENTS:]
    if len(own) > 2:
        raise TypeError("DistributedOptimizer() takes the arguments after groups by name only")
    grouping = dict(zip(("num_groups", "groups"), own, strict=False))
    return roundel.keras.DistributedOptimizer(*shared, **grouping, **options)  # type: ignore[misc]
