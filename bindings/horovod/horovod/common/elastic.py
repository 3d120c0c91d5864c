from collections.abc import Mapping

from roundel._recovery import state
from roundel._recovery.run import run_fn
from roundel._recovery.state import State

__all__ = ["ObjectState", "State", "run_fn"]


class ObjectState(state.ObjectState):
    """A restart gives all ranks rank 0's values, as Horovod's programs expect."""

    def _waived(self, differing: Mapping[str, bool], is_resized: bool) -> set[str]:
        ties = {name for name, does in differing.items() if does and is_resized}
        return ties.union(self._saved_state, super()._waived(differing, is_resized))
