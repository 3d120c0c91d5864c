"""For tests that call gc.freeze() in a job that they share with others."""

import contextlib
import gc


@contextlib.contextmanager
def thawed_afterwards():
    """As a decorator, it collects what the test has frozen, and leaves the heap as in_rank does."""
    gc.collect()  # earlier tests' garbage would count as alive
    yield
    gc.unfreeze()
    gc.collect()
    gc.freeze()
