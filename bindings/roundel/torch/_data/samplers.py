"""What can be learnt from a loader's samplers."""

from typing import Any

from torch.utils.data import DataLoader

POSITION_KEY = "_roundel_position"  # the attribute of a loader whose position is being saved


class KeepsOwnEpoch:
    """Marks a sampler whose `set_epoch()` a prepared loader must leave to the program."""


def is_followed(loader: DataLoader[Any]) -> bool:
    return POSITION_KEY in vars(loader)


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Outermost first."""
    found = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    samplers: dict[int, Any] = {}
    for one in found:
        if one is not None and id(one) not in samplers:
            samplers[id(one)] = one
            found.append(getattr(one, "sampler", None))
    return list(samplers.values())


def shard_count(sampler: object) -> int:
    """Into how many it divides the data itself, as DistributedSampler and its many relatives do."""
    counts = (getattr(sampler, name, None) for name in ("num_replicas", "world_size"))
    return next((count for count in counts if isinstance(count, int)), 1)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
