"""Guards for a rank whose wait has given way, because the others wait for it elsewhere."""

import warnings

from roundel._core import CollectiveError
from roundel.torch._instances import scaler_in_use
from roundel.torch._training.snapshots import Change, Snapshot

_CAUSE = (
    "backward() could not wait for the reduced gradients, because another rank is waiting for this "
    "one elsewhere: it skipped backward() and called a collective, ran fewer passes, or makes its "
    "calls in another order"
)
_FIX = "Run backward() on every rank, before any collective that follows it"
SCALER_FIX = (
    "With a GradScaler, run the same number of passes on every rank, and call "
    "optimizer.synchronize() before the scaler's step() where an accumulation may be incomplete"
)


def announce() -> None:
    """Call it the first time that an optimizer gives way."""
    if scaler_in_use():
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
    if scaler_in_use():
        raise CollectiveError(
            "this rank called step() before its accumulation was complete, while another went on "
            "to other work: its GradScaler has probably skipped the step for an overflow that "
            f"only it could see. {SCALER_FIX}."
        )


def refuse_scaler_with_adasum() -> None:
    """Call it when this rank waits for the others' updates while they wait for something else."""
    if scaler_in_use():
        raise CollectiveError(
            "this rank called step(), while another went on to a collective: its GradScaler has "
            "probably skipped the step for an overflow that only it could see, since op=Adasum "
            "does not reduce gradients. Use bfloat16, which needs no scaler, or op=Average."
        )


def check_untouched(snapshot: Snapshot) -> None:
    """For gradients that the runtime has been reducing since the snapshot."""
    if snapshot.change() is not Change.NONE:
        raise CollectiveError(
            f"{_CAUSE}. The gradients were then changed (clipped, cleared or added to) while "
            f"they were still being reduced. {_FIX}."
        )
