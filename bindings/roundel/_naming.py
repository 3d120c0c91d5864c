"""The names under which an optimizer's operations meet those of the other ranks."""

import hashlib
from collections import Counter

from roundel._process_sets import ProcessSet

twins: Counter[str] = Counter()  # how many optimizers have had each stem


def stem_of(process_set: ProcessSet, labels: list[str]) -> str:
    return f"DistributedOptimizer.{digest((process_set.ranks, labels))}"


def next_name(stem: str) -> str:
    """Call it at an optimizer's first use, since a rank may wrap one that the others never see."""
    twins[stem] += 1
    return f"{stem}.{twins[stem]}"


def bucket_name(name: str, index: int) -> str:
    return f"{name}.bucket{index}"


def member_name(name: str | None, index: int, count: int) -> str | None:
    """For a group that is an operation for each of its tensors."""
    is_numbered = count > 1 and isinstance(name, str) and name
    return f"{name}_{index + 1}of{count}" if is_numbered else name


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
