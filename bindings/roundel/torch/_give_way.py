"""Guards for the time between a backward pass that left gradients unreduced and step()."""

import gc
import warnings

import torch

from roundel._core import CollectiveError

_CAUSE = (
    "backward() could not wait for the reduced gradients, because another rank is waiting for this "
    "one elsewhere: it skipped backward() and called a collective, or makes its calls in another "
    "order"
)
_FIX = "Run backward() on every rank, before any collective that follows it"


def announce() -> None:
    """Call it the first time that an optimizer gives way."""
    if _scaler_in_use():
        raise CollectiveError(
            f"{_CAUSE}. A GradScaler would then look for overflow in unreduced gradients, and the "
            f"ranks could disagree on skipping the step. {_FIX}."
        )
    warnings.warn(
        f"{_CAUSE}. The reduction will end in step(), and gradients are not valid until then. "
        f"{_FIX}.",
        RuntimeWarning,
        stacklevel=2,
    )


def refuse_scaler_out_of_step() -> None:
    """Call it when this rank steps part-way through an accumulation while another goes on."""
    if _scaler_in_use():
        raise CollectiveError(
            "this rank called step() before its accumulation was complete, while another went on "
            "with backward(): its GradScaler has probably skipped the step for an overflow that "
            "only it could see. With a GradScaler, run exactly backward_passes_per_step passes "
            "before each step, or leave that at 1."
        )


class Snapshot:
    """Tells whether the program has written to gradients that the runtime is still reducing."""

    def __init__(self, params: list[torch.Tensor]) -> None:
        self._params = params
        self._gradients = [param.grad for param in params]
        self._versions = self._current_versions()

    def check(self) -> None:
        pairs = zip(self._params, self._gradients, strict=True)
        replaced = any(param.grad is not gradient for param, gradient in pairs)
        if replaced or self._current_versions() != self._versions:
            raise CollectiveError(
                f"{_CAUSE}. The gradients were then changed (clipped, cleared or added to) while "
                f"they were still being reduced. {_FIX}."
            )

    def _current_versions(self) -> list[int]:
        return [gradient._version for gradient in self._gradients if gradient is not None]


def _scaler_in_use() -> bool:
    # A scaler never tells the optimizer of itself, and skips step() when it finds an overflow.
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    return any(
        issubclass(type(candidate), scaler) and candidate._scale is not None
        for candidate in gc.get_objects()
    )
