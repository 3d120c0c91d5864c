"""A loss that is the mean over all ranks' tokens or weights."""

import torch

from roundel import _basics, _core
from roundel._compat.torch import never_compiled


def average_loss(total: torch.Tensor, count: torch.Tensor | float) -> torch.Tensor:
    """Return the sum of the ranks' totals over the sum of their counts, to call `backward()` on.

    Every rank calls it. The optimizer's average then gives the gradient of that mean, which the
    mean of the ranks' own means is not, once their counts differ. With no count at all it is 0.

    Args:
        total: This rank's loss as a sum, as from `reduction="sum"`.
        count: What one process would divide that by: this rank's tokens, or the sum of their
            weights. With accumulation it is for all of the step's passes, whose results then add
            up to the mean.
    """
    if not isinstance(total, torch.Tensor) or total.numel() != 1 or not total.is_floating_point():
        raise ValueError(
            'average_loss(): total must be a tensor of one float, as from reduction="sum"'
        )
    weight = torch.as_tensor(count, dtype=torch.float64, device=total.device)
    if weight.numel() != 1:
        raise ValueError(f"average_loss(): count must be one number, but has {weight.numel()}")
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
