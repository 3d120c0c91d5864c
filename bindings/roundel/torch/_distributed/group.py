"""What the calls of the back end know of their group."""

import atexit
import functools
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta

from torch import distributed

from roundel import _core
from roundel._process_sets import ProcessSet
from roundel.torch._distributed.work import Unwaited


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
        _finished_at_exit().add(self._unwaited)
        self.set_timeout(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self.given_timeout = timeout
        self._unwaited.timeout = None if _is_default(timeout) else timeout.total_seconds()

    def shutdown(self) -> None:
        """Finish the calls in flight, which other ranks may depend on, and release the group."""
        if sys.exc_info()[0] is None:
            self._unwaited.finish()
        self.abort()

    def abort(self) -> None:
        process_set = self._process_set
        _finished_at_exit().discard(self._unwaited)
        # A forked child destroys the groups that it has inherited before it makes its own.
        if process_set.process_set_id and _core.is_initialized() and not _core.is_forked_child():
            _core.remove_process_group(process_set.process_set_id)
            process_set.process_set_id = None


def _is_default(timeout: timedelta) -> bool:
    """Whether PyTorch would pass it if the program gave none.

    A rank that is only slow must not end a job by default, so hangs are then left to the watchdog.
    """
    of_nccl = getattr(distributed.constants, "default_pg_nccl_timeout", None)
    is_nccls = timeout == of_nccl and _core.take_over() == "nccl"
    return is_nccls or timeout == distributed.constants.default_pg_timeout


@functools.cache
def _finished_at_exit() -> weakref.WeakSet[Unwaited]:
    """The calls of the groups that have not been destroyed. The set belongs to the process."""
    groups: weakref.WeakSet[Unwaited] = weakref.WeakSet()

    @atexit.register
    def finish() -> None:
        for unwaited in [] if hasattr(sys, "last_value") else [*groups]:
            unwaited.finish()

    return groups
