"""Importing this prints what `roundel --check-build` needs from Python. It imports no framework."""

import importlib.util
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from roundel._extras import OLDEST, version_of, why_too_old


def _facts() -> Iterator[tuple[str, object]]:
    yield "python", platform.python_version()
    for package in OLDEST:
        yield package, (version := version_of(package))
        absent = f"it is not installed for {sys.executable}; pip install {package}"
        yield f"{package}_problem", why_too_old(package) if version else absent
    # The frameworks' wheels bring their own NCCL, which is then the one that Roundel uses.
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        for library in Path(folder).glob("*/lib/libnccl.so.2"):
            yield "nccl_library", library


for _name, _value in _facts():
    print(f"{_name}={_value}")
