"""What can be learnt from a loader's samplers."""

from typing import Any

from torch.utils.data import DataLoader


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Outermost first."""
    found = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    samplers: dict[int, Any] = {}
    for one in found:
        if one is not None and id(one) not in samplers:
            samplers[id(one)] = one
            found.append(getattr(one, "sampler", None))
    return list(samplers.values())


def shards_itself(sampler: object) -> bool:
    """As DistributedSampler and its many relatives do."""
    counts = (getattr(sampler, name, None) for name in ("num_replicas", "world_size"))
    return any(isinstance(count, int) and count > 1 for count in counts)
