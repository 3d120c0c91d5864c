"""For test_ranks.py. Its name keeps it from being collected otherwise."""

import roundel.numpy as hvd
from support.ranks import TWO, on


@on(TWO)
def test_before():
    assert hvd.size() == 2


@on(TWO)
def test_fails_on_rank_1():
    rank = hvd.rank()
    assert rank + 40 == 40


@on(TWO)
def test_after():
    assert hvd.allreduce(1, op=hvd.Sum) == 2
