"""The handle that torch.distributed gets for a collective."""

import contextlib
import functools
import sys
import traceback
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributed
from torch.futures import Future

from roundel import _core
from roundel._compat.torch import COMPILER_WRAPPERS, current_node, never_compiled, queue_callback
from roundel._handles import wait_for_all

_WRAPPER_MODULES = "roundel.", *COMPILER_WRAPPERS

# When old releases call a process group from C++, they keep only the C++ part of the Work, whose
# wait() then never ends. So each Work is held here until its first use, and the number is capped
# because a program may never use one. PyTorch owns these objects, so shutdown() leaves them.
_MOST_HELD = 64 if torch.__version__ < "2.8" else 0
_unused: deque["Work"] = deque(maxlen=_MOST_HELD)


class Work(distributed.Work):
    """The torch.distributed handle of one or more operations. It is for one thread at a time.

    No thread of the engine runs Python, so a future has to be completed by its caller. That also
    keeps the collectives of its callbacks in one order on all ranks.
    """

    def __init__(
        self,
        operations: Sequence[_core.Work],
        outputs: Sequence[Tensor],
        deliver: Callable[[], None] | None = None,
    ) -> None:
        """`deliver` fills the outputs, where the operation itself has not."""
        super().__init__()
        self._operations = operations
        self._outputs = list(outputs)
        self._deliver = deliver
        self._delivered: torch.cuda.Event | None = None
        self._future: Future[list[Tensor]] | None = None
        self._has_waited = False
        _unused.append(self)

    @never_compiled
    def wait(self, timeout: object = None) -> bool:
        """Wait, and fill the outputs. `timeout` is ignored, since the watchdog finds hangs."""
        self._release()
        wait_for_all(self._operations)
        self._has_waited = True
        deliver, self._deliver = self._deliver, None
        if deliver is not None:
            deliver()
            if gpus := self._gpus():
                self._delivered = torch.cuda.current_stream(gpus[0]).record_event()
        elif self._delivered is not None:  # perhaps on another stream
            torch.cuda.current_stream(self._gpus()[0]).wait_event(self._delivered)
        return True

    def is_completed(self) -> bool:
        return all(operation.done() for operation in self._operations) and self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    @never_compiled
    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            gpus = self._gpus()
            self._future = Future(devices=[*gpus])
            if not (gpus or self._has_waited) and _is_ddps_own_hook():
                queue_callback(self._complete_future)  # ahead of the one in which DDP waits
            else:
                # On a GPU the host waits only for negotiation, and the program's stream not at all.
                with torch.cuda.stream(_side_stream(*gpus)) if gpus else contextlib.nullcontext():
                    self._complete_future()
        return self._future

    def _complete_future(self) -> None:
        assert self._future is not None
        self._future.set_result(self.result())

    def _release(self) -> None:
        if _unused:
            with contextlib.suppress(ValueError):
                _unused.remove(self)

    def _gpus(self) -> list[torch.device]:
        return [output.device for output in self._outputs[:1] if output.is_cuda]


def _is_ddps_own_hook() -> bool:
    """Whether the caller is DDP's C++ hook, which waits for the future only as backward ends.

    A hook that is written in Python may wait for it at once.
    """
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    caller = next((one for one in modules if not one.startswith(_WRAPPER_MODULES)), None)
    return current_node() is not None and caller in ("torch.autograd", "torch.autograd.graph")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
