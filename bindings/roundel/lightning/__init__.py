"""Roundel for Lightning: `Trainer(strategy=RoundelStrategy())`."""

from roundel._extras import require

require("lightning", "roundel.lightning")

from roundel.lightning._strategy import RoundelStrategy  # noqa: E402

__all__ = ["RoundelStrategy"]
