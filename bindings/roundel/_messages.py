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
    """Point-to-point messages, which `roundel.torch` and `roundel.numpy` export as functions.

    Only the sender and the receiver take part. A receive matches the oldest send that has the same
    peer, tag and process set. Do not read or change the tensor of an `_async` call until you have
    passed its handle to `synchronize()`.
    """

    def __init__(self, framework: Framework[T]) -> None:
        self._framework = framework

    def send(
        self, tensor: T, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> None:
        """Send a tensor to one rank, and wait until that rank has received it.

        Two ranks that both send before they receive are deadlocked. Use `send_async()` for that.

        ```python
        if hvd.rank() == 0:
            hvd.send(activations, 1)
        elif hvd.rank() == 1:
            hvd.recv(buffer, 0)
        ```

        Args:
            tensor: The data to send.
            dst: The global rank that receives.
            tag: A number from 0 to 2^31 - 1. A receive matches only a send that has the same tag.
            process_set: A process set that both ranks belong to.
        """
        self._send(tensor, dst, tag, process_set, False).wait()

    def send_async(
        self, tensor: T, dst: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `send()`, and return without waiting for it.

        Args:
            tensor: The data to send.
            dst: The global rank that receives.
            tag: A number from 0 to 2^31 - 1. A receive matches only a send that has the same tag.
            process_set: A process set that both ranks belong to.

        Returns:
            A handle for `poll()` and `synchronize()`.
        """
        return track(self._send(tensor, dst, tag, process_set, True), None)

    def recv(
        self,
        tensor: T,
        src: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Wait for a tensor that another rank sends, and write it into `tensor`.

        Args:
            tensor: The tensor to fill. It must have the dtype and the number of elements of the one
                that is sent.
            src: The global rank to receive from, or `None` for any rank.
            tag: A number from 0 to 2^31 - 1. A receive matches only a send that has the same tag.
            process_set: A process set that both ranks belong to.

        Returns:
            The global rank of the sender.

        Raises:
            CollectiveError: The two tensors differ in dtype or number of elements, or only one is
                on a GPU.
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
        """Start `recv()`, and return without waiting for it.

        Args:
            tensor: The tensor to fill. It must have the dtype and the number of elements of the one
                that is sent.
            src: The global rank to receive from, or `None` for any rank.
            tag: A number from 0 to 2^31 - 1. A receive matches only a send that has the same tag.
            process_set: A process set that both ranks belong to.

        Returns:
            A handle for `poll()` and `synchronize()`. Its result is the global rank of the sender.
        """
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
