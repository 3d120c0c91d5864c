"""Roundel for fastai: `Learner(..., cbs=RoundelCallback())`."""

from roundel._extras import require

require("fastai", "roundel.fastai")

try:
    from roundel.fastai._callback import RoundelCallback
except ImportError as error:
    if error.name != "torch.jit":
        raise
    raise ImportError(
        "this fastai needs torch.jit.script, which PyTorch 2.16 has removed. Upgrade fastai, or "
        "else: pip install 'torch<2.16'"
    ) from error

__all__ = ["RoundelCallback"]
