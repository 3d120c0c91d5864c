"""What the calls of the back end know of their group."""

from collections.abc import Callable
from datetime import timedelta

from torch import distributed

from roundel import _core
from roundel._process_sets import ProcessSet
from roundel.torch._distributed.work import Unwaited

# PyTorch passes these when the program has given no timeout. A rank that is only slow must not end
# a job by default, so they count as none, and hangs are left to the watchdog.
_DEFAULT_TIMEOUTS = {
    getattr(distributed.constants, name, None)
    for name in ("default_pg_timeout", "default_pg_nccl_timeout")
}


class Group:
    """A process set as a group of torch.distributed. It is mixed into a class of PyTorch's."""

    rank: Callable[[], int]  # within the group
    size: Callable[[], int]

    def __init__(self, ranks: list[int], set_id: int, timeout: timedelta) -> None:
        """`ranks` are the global ranks, in the order of their group ranks."""
        self._ranks = ranks
        self._process_set = ProcessSet(ranks)
        self._process_set.process_set_id = set_id
        self._unwaited = Unwaited()
        self.set_timeout(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self.given_timeout = timeout
        self._unwaited.timeout = None if timeout in _DEFAULT_TIMEOUTS else timeout.total_seconds()

    def shutdown(self) -> None:
        process_set = self._process_set
        # A forked child destroys the groups that it has inherited before it makes its own.
        if process_set.process_set_id and _core.is_initialized() and not _core.is_forked_child():
            _core.remove_process_group(process_set.process_set_id)
            process_set.process_set_id = None

    abort = shutdown
