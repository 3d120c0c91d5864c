"""The strategy that makes a Trainer data-parallel."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, distributed, nn

import roundel.torch as hvd
from roundel import _callers
from roundel._compat.lightning import wants_sync_batch_norm
from roundel._compat.torch import BatchNorm, children_of
from roundel.lightning._hooks import Hooks
from roundel.lightning._loaders import Loaders
from roundel.lightning._logs import combine_logs
from roundel.lightning._requeue import Requeue
from roundel.lightning._uneven import UnevenSteps, gather_rows, refuse_collective
from roundel.torch._distributed.rendezvous import ensure_default_group, launch_command
from roundel.torch._prepare import broadcast_module
from roundel.torch._prepared.optimizers import distribute
from roundel.torch._prepared.schedules import lengths_of
from roundel.torch._torchmetrics import allow_uneven_states

T = TypeVar("T")


class RoundelStrategy(ParallelStrategy):
    """A Lightning strategy that trains data-parallel on the ranks that the launcher has started.

    It calls `init()`, divides every loader among the ranks, averages the gradients, and makes
    `self.log()` report the values of all ranks. The launcher sets the number of ranks, so leave out
    the Trainer's `devices` and `num_nodes`. Its methods are Lightning's hooks, which the Trainer
    calls.

    ```python
    from roundel.lightning import RoundelStrategy

    trainer = Trainer(strategy=RoundelStrategy())
    trainer.fit(model, loader)
    ```

    Args:
        **options: Keyword arguments for `roundel.torch.DistributedOptimizer`, such as
            `compression`.
    """

    strategy_name = "roundel"
    is_distributed = True  # so that Lightning passes sync_dist on

    def __init__(self, **options: Any) -> None:
        hvd.init()
        self._hosts: int = hvd.broadcast_object(hvd.cross_size())  # each has a local rank 0
        super().__init__(cluster_environment=_Environment())
        rank_zero_only.rank = hvd.rank()  # type: ignore[attr-defined]
        self._options = options
        self._run_hooks = Hooks()  # these four are for the current run
        self._loaders: Loaders | None = None
        self._uneven_steps: UnevenSteps | None = None
        self._requeue: Requeue | None = None
        self._norm_layers: list[tuple[nn.Module, str, nn.Module]] = []  # with parent and name

    @property
    def root_device(self) -> torch.device:
        """The device that this rank computes on."""
        return self._device or hvd.device()

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        """A device for each rank of this host, since Lightning counts the ranks by this list."""
        return None if self._device is None else [self._device] * hvd.local_size()

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device] | None) -> None:
        self._device = _choose_among(devices) if devices else None

    @property
    def num_nodes(self) -> int:
        """The number of hosts in the job."""
        return self._hosts

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        if count not in (1, self.num_nodes):
            raise ValueError(
                f"the Trainer has num_nodes={count}, but the job is on {self.num_nodes} host(s). "
                "The launcher sets the number of hosts, so leave out num_nodes"
            )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """The arguments with which a `DistributedSampler` gives this rank its part."""
        return {"num_replicas": hvd.size(), "rank": hvd.rank()}

    def setup_environment(self) -> None:
        """Install the hooks for loaders, logging and requeueing, for one run of the Trainer."""
        super().setup_environment()
        ensure_default_group()  # through which torchmetrics gathers its states
        allow_uneven_states()
        trainer = self._module.trainer
        self._loaders = Loaders(trainer, self._run_hooks)
        self._uneven_steps = UnevenSteps(trainer, self._run_hooks)
        self._requeue = Requeue(trainer, self._run_hooks)
        combine_logs(trainer, self._run_hooks)

    def setup(self, trainer: Trainer) -> None:
        """Give every rank the weights of rank 0, and distribute the optimizers."""
        assert self._requeue is not None
        self._requeue.resume()
        if trainer.state.fn == TrainerFn.FITTING and wants_sync_batch_norm(self):
            self._norm_layers = [
                (parent, name, child)
                for parent in self._module.modules()
                for name, child in children_of(parent).items()
                if isinstance(child, BatchNorm)
            ]
            hvd.SyncBatchNorm.convert_sync_batchnorm(self._module)
        super().setup(trainer)
        broadcast_module(self._module)
        if trainer.state.fn == TrainerFn.FITTING:
            for optimizer in self.optimizers:
                if hasattr(optimizer, "param_groups") and optimizer.param_groups:
                    distribute(optimizer, [self._module], **self._options)

    def teardown(self) -> None:
        """Remove the hooks, and put back the model's own batch norm layers."""
        self._run_hooks.close()
        # The stock layers, which share their tensors with ours, let the model load without Roundel.
        while self._norm_layers:
            parent, name, layer = self._norm_layers.pop()
            setattr(parent, name, layer.train(getattr(parent, name).training))
        super().teardown()

    def model_to_device(self) -> None:
        """Move the model to this rank's device."""
        self._module.to(self.root_device)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Save a checkpoint that also has each rank's position in the data."""
        if self._loaders is not None:
            self._loaders.save_positions(checkpoint)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Load a checkpoint's weights and, for `fit()`, this rank's position in the data."""
        super().load_model_state_dict(checkpoint, strict)
        if self._loaders is not None and self._module.trainer.state.fn == TrainerFn.FITTING:
            self._loaders.load_positions(checkpoint)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Keep `backward()` from reducing gradients, while they are being accumulated."""
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(getattr(optimizer, "no_sync", contextlib.nullcontext)())
            yield

    def on_train_start(self) -> None:
        """Refuse a schedule that was sized for one process, and so would never reach its end."""
        trainer, size = self._module.trainer, hvd.size()
        epochs = trainer.max_epochs
        for config in trainer.lr_scheduler_configs:
            if config.interval != "step" or size == 1 or trainer.max_steps != -1 or epochs < 1:
                continue
            if not math.isfinite(trainer.num_training_batches):
                continue
            steps = trainer.estimated_stepping_batches
            # In each epoch the ranks' last step stands for between 1 and N of the loader's.
            least = max((steps - epochs) * size, steps + 1)
            lengths = lengths_of(config.scheduler)
            if steps not in lengths and any(least <= one <= steps * size for one in lengths):
                raise ValueError(
                    f"this {type(config.scheduler).__name__} seems sized for one process, but on "
                    f"{size} ranks the run has {steps} steps, so it would never reach its end. "
                    "Size it with self.trainer.estimated_stepping_batches"
                )

    def on_train_end(self) -> None:
        """Average the statistics of batch norm over the ranks."""
        hvd.average_batch_norm(self._module)  # weight averaging ends with passes that take no step

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Return the reduction of a tensor over all ranks. Any other value is returned as it is."""
        if not isinstance(tensor, Tensor):
            return tensor
        self._need_all_ranks()
        op = reduce_op or "sum"
        if isinstance(op, str):
            op = getattr(distributed.ReduceOp, "AVG" if op.lower() == "mean" else op.upper())
        # Lightning averages counts of samples too, and must not have them rounded.
        is_count = op == distributed.ReduceOp.AVG and not tensor.is_floating_point()
        result = tensor.detach().to(torch.get_default_dtype() if is_count else None, copy=True)
        distributed.all_reduce(result, op, group)
        return result

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Stack the ranks' tensors, or if their lengths differ, join them as `[1, total, ...]`."""
        self._need_all_ranks()
        if tensor.ndim and not sync_grads and group in (None, distributed.group.WORLD):
            return gather_rows(tensor)
        return super().all_gather(tensor, group, sync_grads)

    def barrier(self, name: str | None = None) -> None:
        """Wait until every rank has called `barrier()`."""
        self._need_all_ranks()
        hvd.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return the object of rank `src`."""
        self._need_all_ranks()
        result: T = hvd.broadcast_object(obj, src)
        return result

    def _need_all_ranks(self) -> None:
        if self._uneven_steps is not None and self._uneven_steps.is_in_one:
            refuse_collective()

    @property
    def _module(self) -> Any:
        return self.lightning_module


def _choose_among(devices: list[torch.device]) -> torch.device:
    """Pick this rank's device. Unlike in Lightning's strategies, `devices=4` starts no process."""
    is_cuda, count = devices[0].type == "cuda", len(devices)
    if count == hvd.local_size():
        return devices[hvd.local_rank()]
    advice = f"start the job with:\n  {launch_command(count)}"
    if count not in (1, torch.cuda.device_count() if is_cuda else 1):  # the latter is the default
        raise ValueError(
            f"the Trainer has devices={count}, but this host has {hvd.local_size()} rank(s). The "
            f"launcher sets the number of ranks, so leave out devices, and {advice}"
        )
    if hvd.size() == 1:
        _callers.warn(
            f"this job has one rank, so it uses only one of the {count} GPUs. To use all, {advice}"
        )
    return hvd.device() if is_cuda else devices[0]


class _Environment(ClusterEnvironment):
    """Tells Lightning the ranks, which it would otherwise guess from the scheduler's variables."""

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
        """Does nothing, since the launcher has set it."""

    def set_global_rank(self, rank: int) -> None:
        """Does nothing, since the launcher has set it."""
