"""The public send and receive, which PyTorch and NumPy share."""

import operator
from typing import Generic, TypeVar

from roundel import _core
from roundel._calls import Framework
from roundel._handles import track, track_all
from roundel._process_sets import ProcessSet, global_process_set, id_of

T = TypeVar("T")

ANY_RANK = -1  # as the runtime takes it


def _whole_number(value: int, name: str) -> int:
    """Negative ranks and tags have meanings of their own inside Roundel."""
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < 2**31:
        raise ValueError(f"{name} must be a whole number from 0 to {2**31 - 1}, but is {value!r}")
    return operator.index(value)


class Messages(Generic[T]):
    """Send and receive, which a framework's module exports as functions.

    A receive takes the oldest send that has its peer, its tag and its process set. Ranks are global
    ranks. An `_async` form returns a handle for `synchronize` and `poll`; until then its tensor
    must be left alone.
    """

    def __init__(self, framework: Framework[T]) -> None:
        self._framework = framework

    def send(
        self, tensor: T, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> None:
        """Send the tensor to the rank `dst`, and return once that has received it."""
        self._send(tensor, dst, tag, process_set, False).wait()

    def send_async(
        self, tensor: T, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `send` and return a handle."""
        return track(self._send(tensor, dst, tag, process_set, True), None)

    def recv(
        self,
        tensor: T,
        src: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Fill the tensor from the rank `src`, or from any, and return the rank that sent it.

        The two tensors must have the same dtype and number of elements.
        """
        work = self._recv(tensor, src, tag, process_set, False)
        work.wait()
        return work.source()

    def recv_async(
        self,
        tensor: T,
        src: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `recv` and return a handle, whose result is the rank that sent the tensor."""
        work = self._recv(tensor, src, tag, process_set, True)
        return track_all([work], work.source)

    def _send(
        self, tensor: T, dst: int, tag: int, process_set: ProcessSet, is_async: bool
    ) -> _core.Work:
        address = _whole_number(dst, "dst"), _whole_number(tag, "tag"), id_of(process_set)
        return _core.send(self._framework.readable(tensor, is_async), *address, not is_async)

    def _recv(
        self, tensor: T, src: int | None, tag: int, process_set: ProcessSet, is_async: bool
    ) -> _core.Work:
        peer = ANY_RANK if src is None else _whole_number(src, "src")
        address = peer, _whole_number(tag, "tag"), id_of(process_set)
        target = self._framework.writable(tensor, is_async)
        self.before_receiving_into(tensor)
        return _core.recv(target, *address, not is_async)

    def before_receiving_into(self, tensor: T) -> None:
        """For a framework whose autograd must hear of writes."""
