"""What DDP and Accelerate need, beyond the calls of a back end, to work on Roundel unchanged."""

import functools
import importlib.abc
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from roundel._compat.torch import replace_builtin_hook


@functools.cache
def serve_builtin_hooks() -> None:
    """Give DDP the Python twin of its C++ hook for float16, on the groups that are Roundel's.

    The one in C++ insists on a future whose value was made in C++.
    """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    replace_builtin_hook("FP16_COMPRESS", fp16_compress_hook)


def tell_accelerate_of_the_job() -> None:
    """Where there is no GPU, have Accelerate and Trainer join the job.

    They do so only if told to use the CPU, and otherwise train alone on every rank. Their variable
    for that does not reach a bare PartialState(), and could not wait for the script to choose its
    GPUs. So the constructor is wrapped as its module is imported.
    """
    if _AccelerateFinder.MODULE in sys.modules:
        _default_to_the_cpu(sys.modules[_AccelerateFinder.MODULE])
    else:
        sys.meta_path.insert(0, _AccelerateFinder())


class _AccelerateFinder(importlib.abc.MetaPathFinder):
    MODULE = "accelerate.state"

    def find_spec(self, name: str, *_where: Any) -> ModuleSpec | None:
        if name != self.MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_adapt(module: ModuleType) -> None:
            load(module)
            _default_to_the_cpu(module)

        spec.loader.exec_module = load_and_adapt
        return spec  # type: ignore[no-any-return]


@functools.cache
def _has_only_cpus() -> bool:
    return not getattr(torch, "accelerator", torch.cuda).is_available()


def _default_to_the_cpu(module: ModuleType) -> None:
    construct = module.PartialState.__init__

    @functools.wraps(construct)
    def construct_in_job(state: Any, cpu: bool = False, **kwargs: Any) -> None:
        if not cpu and "LOCAL_RANK" in os.environ:
            cpu = _has_only_cpus()
        construct(state, cpu, **kwargs)

    module.PartialState.__init__ = construct_in_job
