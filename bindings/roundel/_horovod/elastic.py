"""Elastic states with Horovod's convention, that a reset hands rank 0's state to all."""

from collections.abc import Mapping

from roundel._recovery import state


class ObjectState(state.ObjectState):
    """A restart gives all ranks rank 0's values."""

    def _waived(self, differing: Mapping[str, bool], is_resized: bool) -> set[str]:
        ties = {name for name, does in differing.items() if does and is_resized}
        return ties.union(self._saved_state, super()._waived(differing, is_resized))
