"""Roundel and its Python peers behind one interface, each used as its own manual shows."""

import importlib
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import distributed, nn
from torch.optim import Optimizer


class Library(Protocol):
    """What the benchmark needs of a library: allreduces in place, and data-parallel training."""

    rank: int
    size: int

    def sum_one(self, tensor: torch.Tensor, name: str) -> None: ...

    def sum_many(self, tensors: Sequence[torch.Tensor]) -> None: ...

    def distribute(
        self, model: nn.Module, optimizer: Optimizer, is_sharded: bool = False
    ) -> tuple[nn.Module, Optimizer]: ...


class HorovodLike:
    """Horovod or Roundel, which have the same calls."""

    def __init__(self, package: str) -> None:
        self._hvd = importlib.import_module(f"{package}.torch")
        self._hvd.init()
        self.rank: int = self._hvd.rank()
        self.size: int = self._hvd.size()

    def sum_one(self, tensor: torch.Tensor, name: str) -> None:
        # Named, since Horovod caches no unnamed operation.
        self._hvd.allreduce_(tensor, name=name, op=self._hvd.Sum)

    def sum_many(self, tensors: Sequence[torch.Tensor]) -> None:
        hvd = self._hvd
        handles = [
            hvd.allreduce_async_(tensor, name=f"many.{index}", op=hvd.Sum)
            for index, tensor in enumerate(tensors)
        ]
        for handle in handles:
            hvd.synchronize(handle)

    def distribute(
        self, model: nn.Module, optimizer: Optimizer, is_sharded: bool = False
    ) -> tuple[nn.Module, Optimizer]:
        options = {"shard": True} if is_sharded else {}
        return model, self._hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


class Floor(HorovodLike):
    """The least that a step in a job can do: wait for the slowest rank, and send nothing."""

    def __init__(self, scratch: Path) -> None:
        super().__init__("roundel")  # which only compares the ranks' times, between blocks
        with (scratch / "steps").open("a+b") as file:
            file.truncate(8 * self.size)
            self._steps = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def distribute(
        self, model: nn.Module, optimizer: Optimizer, is_sharded: bool = False
    ) -> tuple[nn.Module, Optimizer]:
        optimizer.register_step_pre_hook(self._wait_for_others)
        return model, optimizer

    def _wait_for_others(self, *_call: object) -> None:
        self._steps[self.rank] += 1
        while min(self._steps) < self._steps[self.rank]:
            os.sched_yield()


class Gloo:
    """torch.distributed on Gloo, with DistributedDataParallel."""

    def __init__(self, scratch: Path) -> None:
        self.rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
        self.size = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["PMI_SIZE"])
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group(
            "gloo", (scratch / "store").as_uri(), rank=self.rank, world_size=self.size
        )

    def sum_one(self, tensor: torch.Tensor, name: str) -> None:
        distributed.all_reduce(tensor)

    def sum_many(self, tensors: Sequence[torch.Tensor]) -> None:
        for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()

    def distribute(
        self, model: nn.Module, optimizer: Optimizer, is_sharded: bool = False
    ) -> tuple[nn.Module, Optimizer]:
        if is_sharded:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            rate = optimizer.defaults["lr"]
            optimizer = ZeroRedundancyOptimizer(model.parameters(), type(optimizer), lr=rate)
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer
