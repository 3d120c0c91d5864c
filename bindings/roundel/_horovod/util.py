"""Horovod's small helpers. Their arguments have its names."""

import contextlib
import importlib.util
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from roundel import _build

T = TypeVar("T")

_FRAMEWORKS = "keras", "tensorflow", "torch"
_LAUNCHER_PREFIXES = "HOROVOD_", "OMPI_COMM_WORLD_", "PMI_"


def split_list(l: Sequence[T], n: int) -> list[Sequence[T]]:  # noqa: E741 - Horovod's names
    """Cut `l` into `n` consecutive runs, of which the first ones take the remainder."""
    length, longer = divmod(len(l), n)
    ends = [run * length + min(run, longer) for run in range(n + 1)]
    return [l[begin:end] for begin, end in itertools.pairwise(ends)]


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether `horovod.<ext_base_name>` can be imported."""
    return ext_base_name in _FRAMEWORKS and importlib.util.find_spec(ext_base_name) is not None


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether `horovod.<ext_base_name>` can be imported, and can send GPU tensors."""
    return extension_available(ext_base_name) and _build.cuda_built()


def _taking_verbose(question: Callable[[], int]) -> Callable[..., int]:
    return lambda verbose=False: question()


mpi_built = _taking_verbose(_build.mpi_built)
gloo_built = _taking_verbose(_build.gloo_built)
nccl_built = _taking_verbose(_build.nccl_built)
ddl_built = _taking_verbose(_build.ddl_built)
ccl_built = _taking_verbose(_build.ccl_built)


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank & (num_rank - 1) == 0


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Whether `ver` is at least `target`, which is three numbers such as "2.1.0".

    A pre-release comes before its release.
    """
    wanted = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", str(target))
    found = re.match(r"v?(\d+)(?:\.(\d+))?(?:\.(\d+))?[.\-_]?(a|b|rc|dev)?", str(ver))
    if wanted is None or found is None:
        raise ValueError(f"expected two versions such as '2.1.0', but got {ver!r} and {target!r}")
    *numbers, pre_release = found.groups()
    release = [int(number or 0) for number in numbers]
    return (release, pre_release is None) >= (list(map(int, wanted.groups())), True)


@contextlib.contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Set environment variables for a while. Those given as None are left alone."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    before = {name: os.environ.get(name) for name in given}
    try:
        os.environ.update(given)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def get_env_rank_and_size() -> tuple[int, int]:
    """The rank and the size, from the launcher's variables. It needs no `init`."""
    for prefix in _LAUNCHER_PREFIXES:
        if f"{prefix}RANK" in os.environ and f"{prefix}SIZE" in os.environ:
            return int(os.environ[f"{prefix}RANK"]), int(os.environ[f"{prefix}SIZE"])
    return 0, 1
