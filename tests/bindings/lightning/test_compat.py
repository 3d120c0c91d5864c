"""What Roundel relies on in each private name of Lightning."""

import pytest
from lightning.pytorch import Trainer

from roundel._compat import lightning as compat


@pytest.mark.parametrize("is_wanted", [False, True])
def test_a_strategy_knows_of_sync_batchnorm(is_wanted):
    trainer = Trainer(accelerator="cpu", strategy="ddp", sync_batchnorm=is_wanted, logger=False)
    assert compat.wants_sync_batch_norm(trainer.strategy) is is_wanted
