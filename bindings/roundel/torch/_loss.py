"""A loss that is the mean over all ranks' tokens or weights."""

import torch

from roundel import _basics, _core
from roundel._compat.torch import never_compiled


def average_loss(total: torch.Tensor, count: torch.Tensor | float) -> torch.Tensor:
    """Return the mean loss over the tokens or weights of all ranks, to call `backward()` on.

    Use it when the ranks' batches have different numbers of tokens, or class weights. The mean of
    the ranks' own means would then give a rank with few tokens too much weight. With this loss, the
    optimizer's average of the gradients is the gradient of the whole batch's mean. Every rank must
    call it.

    ```python
    total = F.cross_entropy(logits, labels, ignore_index=-100, reduction="sum")
    loss = hvd.average_loss(total, (labels != -100).sum())
    loss.backward()
    ```

    Args:
        total: This rank's summed loss, as from `reduction="sum"`.
        count: What one process would divide `total` by: this rank's number of tokens, or the sum of
            their weights. With gradient accumulation, pass the count of all of the step's batches
            each time, and do not divide by their number.

    Returns:
        The sum of all ranks' totals divided by the sum of their counts, which is the same on every
            rank. If the counts add up to 0, the divisor is 1.

    Raises:
        ValueError: `total` is not a floating-point tensor with one element, or `count` is not one
            number.
    """
    if not isinstance(total, torch.Tensor) or total.numel() != 1 or not total.is_floating_point():
        raise ValueError(
            "average_loss(): total must be a tensor of one float, such as a loss computed with "
            'reduction="sum"'
        )
    weight = torch.as_tensor(count, dtype=torch.float64, device=total.device)
    if weight.numel() != 1:
        raise ValueError(
            f"average_loss(): count must be one number, but has {weight.numel()} elements. Pass "
            "their sum"
        )
    own = torch.stack([total.reshape(()).double(), weight.reshape(())])
    # The value is that of all ranks, and the gradient this rank's, which the average divides by N.
    sums = _summed(own.detach()) + (own - own.detach()) * _basics.size()
    mean = sums[0] / torch.where(sums[1] == 0, 1, sums[1])
    return mean.to(torch.promote_types(total.dtype, torch.float32))


@never_compiled
def _summed(own: torch.Tensor) -> torch.Tensor:
    sums = own.clone()
    _core.allreduce([sums], _basics.Sum, "average_loss", 0).wait()
    return sums
