"""The name under which an optimizer's rounds meet those of the other ranks."""

import hashlib
from collections import Counter

from roundel._process_sets import ProcessSet
from roundel.torch._state import NamedTensors
from roundel.torch._watch import watch_of

_twins: Counter[str] = Counter()  # how many optimizers have had each stem


def name_for(named: NamedTensors, process_set: ProcessSet) -> str:
    """The same on every rank, whatever else each has wrapped, and in whatever order.

    Optimizers with equal parameter names are told apart by the order of these calls, so make it at
    first use. Optimizers over the very same parameters share a name.
    """
    known = watch_of(named[0][1]).round_names
    identity = tuple(id(param) for _, param in named)
    if identity not in known:
        digest = hashlib.sha256(repr((process_set.ranks, [label for label, _ in named])).encode())
        stem = f"DistributedOptimizer.{digest.hexdigest()[:8]}"
        _twins[stem] += 1
        known[identity] = f"{stem}.{_twins[stem]}"
    return known[identity]
