"""The parts of a loader, and what can be learnt from them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from roundel.torch._data.randomness import KINDS


class KeepsOwnEpoch:
    """Marks a sampler whose `set_epoch()` a prepared loader must leave to the program."""


class Sharding:
    """Marks the sampler that prepare() puts around a loader's own."""


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Return a loader's samplers and those nested in them, outermost first."""
    found = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    samplers: dict[int, Any] = {}
    for one in found:
        if one is not None and id(one) not in samplers:
            samplers[id(one)] = one
            found.append(getattr(one, "sampler", None))
    return [one for one in samplers.values() if not isinstance(one, Sharding)]


def stateful_samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Return the samplers with a `state_dict()`.

    torchdata's DistributedSampler is left out: its state is only a count, which prefetching
    inflates.
    """
    samplers = samplers_of(loader)
    return [one for one in samplers if is_stateful(one) and not is_stock(one)]


def owners_of(loader: DataLoader[Any]) -> list[Any]:
    """The objects that may hold a generator or an epoch. The data set is the last."""
    return [loader, *samplers_of(loader), loader.dataset]


def epoch_owners_of(loader: DataLoader[Any]) -> list[Any]:
    return [one for one in owners_of(loader)[1:] if callable(getattr(one, "set_epoch", None))]


def epoch_of(owner: object) -> int | None:
    epoch: Any = getattr(owner, "epoch", None)
    return int(epoch) if hasattr(epoch, "__index__") else None


def generators_of(owners: Iterable[object]) -> list[Any]:
    found = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    return [value for value in found if isinstance(value, KINDS)]


def shard_count(sampler: object) -> int:
    """Return the number of shards of a DistributedSampler or similar, and 1 for other samplers."""
    counts = (getattr(sampler, name, None) for name in ("num_replicas", "world_size"))
    return next((count for count in counts if isinstance(count, int)), 1)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def is_stateful(value: object) -> bool:
    methods = getattr(value, "state_dict", None), getattr(value, "load_state_dict", None)
    return all(map(callable, methods)) and not isinstance(value, type)


def is_from(package: str, kind: type) -> bool:
    """Whether that package defines the class or one of its bases. It need not be installed."""
    return any(base.__module__.partition(".")[0] == package for base in kind.__mro__)


def is_stock(sampler: object) -> bool:
    """Whether it is one of PyTorch's or torchdata's, and no subclass."""
    return type(sampler).__module__.startswith(("torch.utils.data.", "torchdata."))


def plain_class_of(loader: DataLoader[Any]) -> Any:
    """The class that it had before prepare() or a Checkpoint gave it a subclass."""
    return getattr(loader, "_roundel_base", type(loader))


@contextlib.contextmanager
def overriding(loader: DataLoader[Any], settings: dict[str, Any]) -> Iterator[None]:
    """Changes attributes for as long as it takes the loader's iterator to read them."""
    attributes = vars(loader)
    before = {name: attributes[name] for name in settings if name in attributes}
    attributes.update({name: settings[name] for name in before})
    try:
        yield
    finally:
        attributes.update(before)
