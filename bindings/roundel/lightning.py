"""Roundel for Lightning: `Trainer(strategy=RoundelStrategy())`."""

from roundel._extras import require

require("lightning", "roundel.lightning")

# ruff: noqa: E402
import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, distributed
from torch.utils.data import DataLoader, DistributedSampler

import roundel.torch as hvd
from roundel.torch._data.dealing import Dealer
from roundel.torch._distributed.rendezvous import ensure_default_group, launch_command
from roundel.torch._prepare import broadcast_module, distribute

__all__ = ["RoundelStrategy"]

T = TypeVar("T")


class RoundelStrategy(ParallelStrategy):
    """Trains a LightningModule on the ranks that the launcher has started. It calls `init()`.

    Args:
        options: For `DistributedOptimizer`, such as `compression`.
    """

    strategy_name = "roundel"
    is_distributed = True  # so that Lightning shards the loaders

    def __init__(self, **options: Any) -> None:
        hvd.init()
        super().__init__(cluster_environment=_Environment())
        rank_zero_only.rank = hvd.rank()  # type: ignore[attr-defined]
        self._options = options
        self._seed = 0

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices or [hvd.device()]
        if devices[0].type != "cuda":
            return devices[0]
        is_one_each = len(devices) == hvd.local_size()
        return devices[hvd.local_rank()] if is_one_each else hvd.device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": hvd.size(), "rank": hvd.rank(), "seed": self._seed}

    def setup_environment(self) -> None:
        self._check_devices()
        super().setup_environment()
        ensure_default_group()  # through which torchmetrics gathers its states
        # Shards cover the data only if all ranks shuffle alike, however each has been seeded.
        self._seed = self.broadcast(int(os.environ.get("PL_GLOBAL_SEED", 0)))

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING and self._layer_sync is not None:
            hvd.SyncBatchNorm.convert_sync_batchnorm(self._module)
        super().setup(trainer)
        broadcast_module(self._module)
        if trainer.state.fn == TrainerFn.FITTING:
            for optimizer in self.optimizers:
                if hasattr(optimizer, "param_groups") and optimizer.param_groups:
                    distribute(optimizer, [self._module], **self._options)

    def model_to_device(self) -> None:
        self._module.to(self.root_device)

    def process_dataloader(self, dataloader: object) -> object:
        sampler = dataloader.sampler if isinstance(dataloader, DataLoader) else None
        if isinstance(sampler, DistributedSampler) and self._module.trainer.training:
            count = len(sampler.dataset)  # type: ignore[arg-type]
            Dealer(hvd.rank(), hvd.size(), 1, True).check_enough(count, "sample(s)")
        return dataloader

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(getattr(optimizer, "no_sync", contextlib.nullcontext)())
            yield

    def on_validation_start(self) -> None:
        hvd.average_batch_norm(self._module)

    def on_train_end(self) -> None:
        hvd.average_batch_norm(self._module)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        op = reduce_op or "sum"
        if isinstance(op, str):
            op = getattr(distributed.ReduceOp, "AVG" if op.lower() == "mean" else op.upper())
        # Lightning averages counts of samples too, and must not have them rounded.
        is_count = op == distributed.ReduceOp.AVG and not tensor.is_floating_point()
        result = tensor.detach().to(torch.get_default_dtype() if is_count else None, copy=True)
        distributed.all_reduce(result, op, group)
        return result

    def barrier(self, name: str | None = None) -> None:
        hvd.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        result: T = hvd.broadcast_object(obj, src)
        return result

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def _check_devices(self) -> None:
        """`devices=4` starts four processes under Lightning's own strategies, and none here."""
        devices = self.parallel_devices or []
        by_default = torch.cuda.device_count() if self.root_device.type == "cuda" else 1
        if len(devices) not in (1, by_default, hvd.local_size()):
            raise ValueError(
                f"the Trainer has devices={len(devices)}, but this host has {hvd.local_size()} "
                "rank(s). The launcher sets their number, so leave it out, and start the job with:"
                f"\n  {launch_command(len(devices))}"
            )


class _Environment(ClusterEnvironment):
    """Given outright, or else Lightning would guess from the scheduler's variables."""

    creates_processes_externally = True
    main_address = ""
    main_port = 0

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return hvd.size()

    def global_rank(self) -> int:
        return hvd.rank()

    def local_rank(self) -> int:
        return hvd.local_rank()

    def node_rank(self) -> int:
        return hvd.cross_rank()

    def set_world_size(self, size: int) -> None:
        """The launcher has."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher has."""
