"""Importing this prints what `roundel --check-build` needs from Python. It imports no framework."""

import platform
import sys
from collections.abc import Iterator

from roundel._extras import OLDEST, nccl_libraries, version_of, why_too_old


def _facts() -> Iterator[tuple[str, object]]:
    yield "python", platform.python_version()
    for package in OLDEST:
        yield package, (version := version_of(package))
        absent = f"it is not installed for {sys.executable}; pip install {package}"
        yield f"{package}_problem", why_too_old(package) if version else absent
    for library in nccl_libraries():
        yield "nccl_library", library


for _name, _value in _facts():
    print(f"{_name}={_value}")
