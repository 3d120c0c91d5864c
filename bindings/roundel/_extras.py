"""Finds the optional packages and their versions, without importing them."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path

OLDEST = {"torch": (2, 1), "tensorflow": (2, 16), "keras": (3, 11), "jax": (0, 6)}
_OTHER_DISTRIBUTIONS = {
    "tensorflow": (
        "tensorflow-cpu",
        "tensorflow-aarch64",
        "tensorflow-cpu-aws",
        "intel-tensorflow",
        "tf-nightly",
        "tf-nightly-cpu",
    ),
    "keras": ("keras-nightly",),
}


def version_of(package: str) -> str:
    """A package's version, or "" if neither pip nor conda has installed it."""
    names = package, *_OTHER_DISTRIBUTIONS.get(package, ())
    for folder in sys.path:
        for name in names:
            for distribution in importlib.metadata.distributions(name=name, path=[folder]):
                return distribution.version
    return ""


def release_in(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def why_too_old(package: str) -> str:
    version, oldest = version_of(package), OLDEST.get(package, (0, 0))
    if not version or release_in(version) >= oldest:
        return ""
    return f"{version} is too old; Roundel needs {oldest[0]}.{oldest[1]} or newer"


def nccl_libraries() -> list[Path]:
    """The copies of NCCL that the frameworks' wheels have brought, which Roundel uses too."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = (nvidia and nvidia.submodule_search_locations) or ()
    return [library for folder in folders for library in Path(folder).glob("*/lib/libnccl.so.2")]


@functools.cache
def load_nccl() -> None:
    """TensorFlow and JAX may load their wheels' NCCL only for collectives of their own."""
    for library in nccl_libraries():
        with contextlib.suppress(OSError):  # the runtime looks too, and says if it has none
            ctypes.CDLL(str(library))


def require(package: str, integration: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{integration} needs {package}: pip install {package}", name=package
        )
    if reason := why_too_old(package):
        raise ImportError(f"{package} {reason}: pip install --upgrade {package}", name=package)
