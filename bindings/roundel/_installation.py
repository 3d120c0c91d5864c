"""Importing this prints what `roundel --check-build` needs from Python. It imports no framework."""

import importlib.metadata
import importlib.util
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def _facts() -> Iterator[tuple[str, object]]:
    yield "python", platform.python_version()
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        yield "torch_problem", f"it is not installed for {sys.executable}; pip install torch"
    else:
        yield "torch", version
        if [int(number) for number in re.findall(r"\d+", version)[:2]] < [2, 1]:
            yield "torch_problem", f"{version} is too old; Roundel needs 2.1 or newer"
    # PyTorch's wheels bring their own NCCL, which is then the one that Roundel uses.
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        for library in Path(folder).glob("*/lib/libnccl.so.2"):
            yield "nccl_library", library


for _name, _value in _facts():
    print(f"{_name}={_value}")
