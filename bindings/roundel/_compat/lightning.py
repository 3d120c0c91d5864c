"""The private names of Lightning, from 2.6 on."""

from lightning.pytorch.strategies import ParallelStrategy


def wants_sync_batch_norm(strategy: ParallelStrategy) -> bool:
    """Whether the strategy's Trainer was given `sync_batchnorm=True`."""
    return strategy._layer_sync is not None
