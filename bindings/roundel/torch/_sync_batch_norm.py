"""Batch normalisation with the statistics of all ranks' batches together."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from roundel._basics import Sum
from roundel._compat.torch import BatchNorm, checks_input, children_of
from roundel._process_sets import ProcessSet, global_process_set, members_of
from roundel.torch._framework import FRAMEWORK
from roundel.torch._gradients import DifferentiableCalls

_calls = DifferentiableCalls(FRAMEWORK)
_STOCK_KINDS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


@checks_input
class SyncBatchNorm(BatchNorm):
    """Batch normalisation that uses the statistics of all ranks' batches together.

    It replaces `torch.nn.BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d`, on CPUs and GPUs. The
    ranks' batches may differ in size, and may even be empty. In training, every rank must run each
    such layer, forward and backward, in the same order.

    ```python
    model = hvd.SyncBatchNorm.convert_sync_batchnorm(model)
    ```

    Args:
        num_features: The number of channels, which is the size of the input's second dimension.
        eps: Added to the variance for numerical stability.
        momentum: The weight of a new batch in the running statistics, or `None` for a cumulative
            average.
        affine: Whether the layer has a learnable scale and shift.
        track_running_stats: Whether to keep running statistics, for use in evaluation.
        process_set: The ranks whose batches are combined.
    """

    # None for all ranks, so that a pickled model holds no set of a job that has ended.
    process_set: ProcessSet | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_set = None if process_set is global_process_set else process_set

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_set: ProcessSet = global_process_set
    ) -> nn.Module:
        """Replace each of PyTorch's batch norm layers in a model with a `SyncBatchNorm`.

        The new layers keep the same parameter and buffer objects, so an existing optimizer stays
        valid.

        Args:
            module: The model, which is changed in place, or a single layer.
            process_set: The ranks whose batches are combined.

        Returns:
            `module`, or its replacement if it is itself a batch norm layer.

        Raises:
            TypeError: A layer is a batch norm subclass with its own `forward()`.
            ValueError: A layer is lazy, and has not run yet.
        """
        return cls._convert(module, process_set, {})

    @classmethod
    def _convert(
        cls, module: nn.Module, process_set: ProcessSet, done: dict[nn.Module, nn.Module]
    ) -> nn.Module:
        if module in done:
            return done[module]
        done[module] = module
        if isinstance(module, BatchNorm) and not isinstance(module, SyncBatchNorm):
            _check_convertible(module)
            layer = done[module] = cls(module.num_features, process_set=process_set)
            vars(layer).update(vars(module))  # options, mode, tensors and hooks
        for name, child in list(children_of(module).items()):
            if child is not None:
                children_of(module)[name] = cls._convert(child, process_set, done)
        return done[module]

    def check_input(self, input: Tensor) -> None:
        """Raise `ValueError` unless the input has the shape `[batch, num_features, ...]`.

        Args:
            input: The batch that was passed to `forward()`.
        """
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape [batch, {self.num_features}, ...], but it is "
                f"{list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        """Normalise this rank's batch. In training this is a collective call.

        Args:
            input: A tensor of shape `[batch, num_features, ...]`.

        Returns:
            A tensor of the same shape and dtype.
        """
        process_set = self.process_set or global_process_set
        uses_batch = self.training or self.running_mean is None
        if not uses_batch or len(members_of(process_set)) == 1:
            return super().forward(input)
        self.check_input(input)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(wide, process_set)
        if self.training and self.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1))

        # Folded into one multiply-add, for which autograd keeps nothing but the input.
        scale = (variance + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        shift = -mean * scale if self.bias is None else self.bias - mean * scale
        along_channels = [-1] + [1] * (input.dim() - 2)
        scale, shift = (one.to(wide.dtype).view(along_channels) for one in (scale, shift))
        return torch.addcmul(shift, wide, scale).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.num_batches_tracked is None:
            return
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, current in (self.running_mean, mean), (self.running_var, variance):
            if running is not None:
                running.lerp_(current.to(running.dtype), weight)


def _check_convertible(layer: BatchNorm) -> None:
    if any(map(is_lazy, [*layer.parameters(), *layer.buffers()])):
        raise ValueError("the model has lazy layers; run one forward pass before converting it")
    if all(type(layer).forward is not kind.forward for kind in _STOCK_KINDS):
        raise TypeError(
            f"{type(layer).__name__} is a batch norm with a forward() of its own, which converting "
            "would drop; derive it from hvd.SyncBatchNorm instead"
        )


def _statistics(batch: Tensor, process_set: ProcessSet) -> tuple[Tensor, Tensor, Tensor]:
    """The count, and each channel's mean and biased variance, in float64.

    The backward pass of the allreduce gives each input the gradient of the sum of all ranks'
    losses, which the optimizer's average then makes that of their mean.
    """
    dimensions = [0, *range(2, batch.dim())]
    own_count = batch.numel() // batch.shape[1]
    if own_count == 0:
        variance = mean = batch.sum(dimensions)
    else:
        variance, mean = torch.var_mean(batch, dimensions, correction=0)
    mean = mean.double()
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * own_count
    (totals,) = _calls.allreduce([moments], (Sum, 1.0, 1.0), (None, process_set), False)
    count = totals[0, 0].detach()
    if own_count < 2 and count < 2:  # in this order, since reading `count` waits for the GPU
        raise ValueError(
            "batch norm needs more than 1 value per channel in training, counting the batches of "
            "all ranks together. Use a larger batch, or drop_last=True"
        )
    mean = totals[1] / count
    return count, mean, (totals[2] / count - mean.square()).clamp_min(0)
