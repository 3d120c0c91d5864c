"""The two ways to plug a Python back end into PyTorch: as a Backend, or as a ProcessGroup."""

from datetime import timedelta
from typing import Any

from torch import distributed

from roundel import _core
from roundel._compat.torch import (
    C10dBackend,
    timeout_of,
    with_private_methods,
    with_sequence_numbers,
)
from roundel.torch._distributed.collectives import Collectives
from roundel.torch._distributed.messages import Messages

# PyTorch's stubs describe overloads that it never calls.
# mypy: disable-error-code="override, assignment, misc"


@with_sequence_numbers
class RoundelBackend(Collectives, Messages, C10dBackend):
    """The back end of one process group, for some of its devices or for all."""

    supports_splitting = True

    def __init__(self, ranks: list[int], set_id: int, timeout: timedelta) -> None:
        C10dBackend.__init__(self, ranks.index(_core.placement().rank), len(ranks))
        Collectives.__init__(self, ranks, set_id, timeout)

    def getBackendName(self) -> str:  # noqa: N802
        return "roundel"

    @property
    def options(self) -> Any:
        return C10dBackend.Options("roundel", timeout=self.given_timeout)

    def split(self, _store: object, group_ranks: list[int], opts: Any) -> "RoundelBackend | None":
        if self.rank() not in group_ranks:
            return None
        ranks, timeout = [self._ranks[one] for one in group_ranks], timeout_of(opts)
        return RoundelBackend(
            ranks, _core.add_process_group(ranks, timeout.total_seconds()), timeout
        )

    def perform_nocolor_split(self, _device: object) -> None:
        """NCCL needs the ranks outside a new group to take part in making it. Roundel does not."""


@with_private_methods
class RoundelProcessGroup(Collectives, Messages, distributed.ProcessGroup):
    """A whole process group, for the releases in which Python cannot subclass a back end."""

    def __init__(self, ranks: list[int], set_id: int, timeout: timedelta, name: str) -> None:
        distributed.ProcessGroup.__init__(self, ranks.index(_core.placement().rank), len(ranks))
        Collectives.__init__(self, ranks, set_id, timeout)
        self._name = name
        self._description = "undefined"

    # The base class looks all of these up in a back end written in C++, which this group lacks.

    def getBackendName(self) -> str:  # noqa: N802
        return "roundel"

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def set_description(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
