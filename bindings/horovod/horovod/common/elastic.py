from collections.abc import Collection

from roundel._recovery import state
from roundel._recovery.run import run_fn
from roundel._recovery.state import State

__all__ = ["ObjectState", "State", "run_fn"]


class ObjectState(state.ObjectState):
    """When the number of ranks changes all take rank 0's values, as Horovod's programs expect."""

    def _waived(self, differing: Collection[str]) -> Collection[str]:
        return differing
