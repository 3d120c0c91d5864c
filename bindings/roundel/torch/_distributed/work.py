"""The handles that torch.distributed gets for a call."""

import contextlib
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.futures import Future

from roundel import _core
from roundel._compat.torch import (
    never_compiled,
    queue_callback,
    with_source_rank,
)
from roundel._handles import wait_for_all
from roundel.torch._distributed import futures
from roundel.torch._distributed.call_order import Extent, MemoryInUse
from roundel.torch._distributed.callers import is_ddps_own_hook

# When old releases call a process group from C++, they keep only the C++ part of the Work, whose
# wait() then never ends. So each Work is held here until its first use, and the number is capped
# because a program may never use one. PyTorch owns these objects, so shutdown() leaves them.
_MOST_HELD = 64 if torch.__version__ < "2.8" else 0
_unused: deque["Work"] = deque(maxlen=_MOST_HELD)

# A program may never wait, so Works that have their results are forgotten. On a GPU even those need
# a wait, which orders the program's stream after them, so this many are kept.
_MOST_UNWAITED_ON_GPU = 64


class Work(distributed.Work):
    """The torch.distributed handle of one or more operations.

    It has no get_future_result(), which PyTorch would then call, and start a thread, for each one.
    """

    def __init__(
        self,
        operations: Sequence[_core.Work],
        outputs: Sequence[Tensor],
        unwaited: "Unwaited",
        deliver: Callable[[], None] | None = None,
        earlier: Sequence["Work"] = (),
    ) -> None:
        """It stays in `unwaited` until its first wait, which also waits for `earlier`.

        `deliver` fills a sparse output.
        """
        super().__init__()
        self.seconds = unwaited.timeout  # the base class has taken the name `timeout`
        self._operations = operations
        self._outputs = list(outputs)
        self._unwaited = unwaited
        self._deliver = deliver
        self._earlier = earlier
        self._delivered: torch.cuda.Event | None = None
        self._future: Future[list[Tensor]] | None = None
        self._is_future_in_background = self._has_waited = False
        self.has_timed_out = False
        if futures.pending:
            futures.note_operations(operations)
        _unused.append(self)
        unwaited.add(self)

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait, and fill the outputs. A call that times out stays in flight."""
        seconds = seconds_in(timeout) or self.seconds
        if seconds and not has_ended_within(self._operations, seconds):
            raise self._timeout_error(seconds)
        if self._earlier:
            earlier, self._earlier = self._earlier, ()
            self._unwaited.wait(earlier)
        self._release()
        wait_for_all(self._operations)
        self._has_waited = True
        deliver, self._deliver = self._deliver, None
        if deliver is not None:
            deliver()
            if gpus := self.gpus():
                self._delivered = torch.cuda.current_stream(gpus[0]).record_event()
        elif self._delivered is not None:  # perhaps on another stream
            torch.cuda.current_stream(self.gpus()[0]).wait_event(self._delivered)
        if self._is_future_in_background and not futures.is_in_callback():
            with contextlib.suppress(RuntimeError):  # it has timed out earlier
                self.get_future().wait()  # callers go on to read its value()
        return True

    def is_completed(self) -> bool:
        return all(operation.done() for operation in self._operations) and self.wait()

    def has_results(self) -> bool:
        """Whether the outputs are complete even without a wait, or on a GPU their work enqueued."""
        return self._deliver is None and all(operation.done() for operation in self._operations)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    @never_compiled
    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            gpus, is_deferred = self.gpus(), not self._has_waited and is_ddps_own_hook()
            is_for_later = not (is_deferred or gpus or self._deliver or self._has_waited)
            if is_for_later and futures.can_complete_later():
                self._future = self._later(self._result_by_now)
                self._is_future_in_background = True
                return self._future
            self._future = Future(devices=[*gpus])
            if is_deferred:
                self._unwaited.defer(self._complete_future)
            else:
                # On a GPU the host waits only for negotiation, and the program's stream not at all.
                with torch.cuda.stream(_side_stream(*gpus)) if gpus else contextlib.nullcontext():
                    self._complete_future()
        return self._future

    def _later(self, result: Callable[[], list[Tensor]]) -> Future[list[Tensor]]:
        return self._unwaited.completer.future_of(self._operations, self.seconds, result)

    def _result_by_now(self) -> list[Tensor]:
        if self.has_results():
            return self.result()
        if self.seconds and threading.main_thread().is_alive():
            raise self._timeout_error(self.seconds)
        raise RuntimeError(
            "the program ended while this torch.distributed call was still in flight. Wait for its "
            "future before exiting"
        )

    def _complete_future(self) -> None:
        assert self._future is not None
        self._future.set_result(self.result())

    def _timeout_error(self, seconds: float) -> Exception:
        self.has_timed_out = True
        return distributed.DistBackendError(
            f"Timed out on rank {_core.placement().rank}: the other ranks have not made the "
            f"matching call within {seconds:g} s, the timeout that the program gave "
            "torch.distributed. If they are only slow, pass a longer timeout="
        )

    def _release(self) -> None:
        self._unwaited.discard(self)
        if _unused:
            with contextlib.suppress(ValueError):
                _unused.remove(self)

    def gpus(self) -> list[torch.device]:
        return [output.device for output in self._outputs[:1] if output.is_cuda]


@with_source_rank
class Message(Work):
    """The handle of a send or a receive, which no barrier waits for."""

    def __init__(
        self, operation: _core.Work, tensor: Tensor, ranks: list[int], timeout: float | None
    ) -> None:
        super().__init__([operation], [tensor], _UNTRACKED)
        self.seconds, self._ranks = timeout, ranks

    def source_rank(self) -> int:
        return self._ranks.index(self._operations[0].source())

    def _later(self, result: Callable[[], list[Tensor]]) -> Future[list[Tensor]]:
        """Messages end in any order, so each has a thread to itself."""
        return futures.Completer().future_of(self._operations, self.seconds, result)


class Unwaited:
    """A group's Works that nobody has waited for. Some programs end them all with a barrier()."""

    def __init__(self) -> None:
        self.timeout: float | None = None  # in seconds, for each new Work
        self.completer = futures.Completer()
        self.memory: MemoryInUse[Work] = MemoryInUse()  # of the asynchronous ones
        self._works: dict[Work, None] = {}  # oldest first
        self._deferred: list[Callable[[], None]] = []
        self._lock = threading.RLock()  # futures are completed on another thread

    def add(self, work: Work) -> None:
        with self._lock:
            for oldest in [*itertools.islice(self._works, 2)]:
                most = _MOST_UNWAITED_ON_GPU if oldest.gpus() else 0
                if len(self._works) > most and oldest.has_results():
                    self.discard(oldest)
            self._works[work] = None

    def discard(self, work: Work) -> None:
        with self._lock:
            self._works.pop(work, None)
            if self.memory.by_call:
                self.memory.discard(work)

    def note_memory(self, work: Work, extents: list[Extent]) -> None:
        with self._lock:
            if work in self._works:
                self.memory.add(work, extents)

    def users_of(self, extents: list[Extent]) -> list[Work]:
        with self._lock:
            return self.memory.users_of(extents)

    def all(self) -> list[Work]:
        return [*self._works]

    def wait(self, works: Sequence[Work]) -> None:
        for work in works:
            with contextlib.suppress(_core.CollectiveError):  # the caller's own wait() raises it
                work.wait()

    def finish(self) -> None:
        """Wait for all but those that the program has given up on."""
        if _core.is_initialized() and not _core.is_forked_child():
            with contextlib.suppress(distributed.DistBackendError):
                self.wait([work for work in self.all() if not work.has_timed_out])

    def defer(self, complete_future: Callable[[], None]) -> None:
        """Call it as the backward pass ends, ahead of the callback in which DDP waits."""
        self._deferred.append(complete_future)
        queue_callback(self._complete_deferred)

    def _complete_deferred(self) -> None:
        # All of them, since with reentrant checkpointing DDP may wait at the end of a nested pass.
        deferred, self._deferred = self._deferred, []
        for complete_future in deferred:
            complete_future()


class _Untracked(Unwaited):
    def add(self, work: Work) -> None:
        """Keep nothing."""


_UNTRACKED = _Untracked()


class Finished(distributed.Work):
    """The handle of a call with `async_op=False` that has waited before it returned."""

    outputs: list[Tensor]  # set by the caller, which is quicker than a Python __init__

    @never_compiled
    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self.outputs

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future(
            devices=[one.device for one in self.outputs if one.is_cuda]
        )
        future.set_result(self.outputs)
        return future


def seconds_in(timeout: timedelta | None) -> float | None:
    """PyTorch gives 0 or less for no timeout."""
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


def has_ended_within(operations: Sequence[_core.Work], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    for operation in operations:
        _core.wait_for_any([operation], deadline - time.monotonic())
    return all(operation.done() for operation in operations)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
