"""Sends buckets while the backward pass goes on."""

import torch

from roundel._compat import torch as compat
from roundel._compat.torch import storage_address, storage_use_count
from roundel.torch._training.plan import Plan


class Overlap:
    """Follows one backward pass of a plan that has several buckets.

    A gradient is dealt with one hook late, when the program's own hooks are done with it and
    autograd has let go of what it was made from.
    """

    def __init__(self, plan: Plan, sends: bool) -> None:
        self._bucket_of = plan.bucket_of
        self._missing = [set(bucket.params) for bucket in plan.buckets] if sends else []
        self._last: torch.Tensor | None = None
        self._last_is_new = False
        self._stream: torch.cuda.Stream | None = None  # of the last accumulation on a GPU

    def advance(self, param: torch.Tensor | None, is_new: bool) -> int | None:
        """Note the next accumulation, or the end, and return a bucket that can leave now."""
        last = self._last
        if last is param:
            return None
        if param is not None and param.is_cuda:
            self._follow_stream(param.get_device())
        if last is not None and self._last_is_new:
            _give_own_memory(last)
        self._last, self._last_is_new = param, is_new
        if last is None:
            return None
        index = self._bucket_of.get(last)
        if index is None or not self._missing or last not in self._missing[index]:
            return None
        self._missing[index].remove(last)
        return None if self._missing[index] else index

    def _follow_stream(self, ordinal: int) -> None:
        """A bucket waits for the stream that sends it, which must so wait for those before it."""
        if self._stream is None or self._stream.cuda_stream != compat.stream_address(ordinal):
            previous, self._stream = self._stream, torch.cuda.current_stream(ordinal)
            if previous is not None:
                self._stream.wait_stream(previous)


def _give_own_memory(param: torch.Tensor) -> None:
    """A new gradient can be a view of one that earlier layers are yet to read.

    Adding `weight[None]` to an activation does that. Reducing it in place would corrupt them.
    """
    gradient = param.grad
    if gradient is None or gradient.is_sparse:
        return
    # Two uses are the gradient's and that of the storage object made here. PyTorch 2.1 cannot tell.
    if (
        storage_use_count is None
        or storage_use_count(storage_address(gradient.untyped_storage())) > 2
    ):
        param.grad = gradient.clone()
        if gradient.is_cuda:  # which another stream may have allocated
            gradient.record_stream(torch.cuda.current_stream(gradient.get_device()))
