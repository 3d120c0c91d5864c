"""The allreduce of sparse tensors: an allgather of their indices and one of their values."""

from collections.abc import Callable

import torch

from roundel._basics import Average, Sum
from roundel._calls import Address, Calls
from roundel._compat.torch import raw_indices, raw_values
from roundel._options import is_one_of
from roundel._process_sets import ProcessSet, global_process_set, members_of
from roundel.torch._framework import FRAMEWORK

_calls = Calls(FRAMEWORK)


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Start to sum or average a sparse COO tensor over the ranks.

    ```python
    finish = hvd.sparse_allreduce_async(gradient, "embedding", hvd.Sum)
    total = finish().coalesce()
    ```

    Args:
        tensor: A sparse COO tensor, of the same shape on every rank.
        name: A name by which the ranks' calls are matched, or `None` to match them in order.
        op: `Sum` or `Average`. The average of integers is a floating-point tensor.
        process_set: The ranks that take part.

    Returns:
        A function that waits for the operation and returns the result, which is not coalesced.

    Raises:
        ValueError: `tensor` is not a sparse COO tensor, or `op` is another reduction.
    """
    if not is_one_of(op, Sum, Average):
        raise ValueError(
            "sparse_allreduce_async() supports only op=Sum and op=Average. For any other op, call "
            "allreduce() on tensor.to_dense()"
        )
    return SparseAllreduce(tensor, op, (name, process_set))


class SparseAllreduce:
    """A sparse allreduce in flight. Calling it waits, and returns the result."""

    def __init__(self, tensor: torch.Tensor, op: int, address: Address) -> None:
        if not isinstance(tensor, torch.Tensor) or not tensor.is_sparse:
            raise ValueError(
                "expected a sparse COO tensor. Use allreduce() for a dense tensor, or convert it "
                "with to_sparse_coo()"
            )
        self._shape = tensor.shape
        self._divisor = len(members_of(address[1])) if op == Average else None
        # An empty tensor that carries only the shape, so that all ranks raise if shapes differ.
        shape = torch.empty(0, *tensor.shape, dtype=torch.uint8, device="cpu")
        self._parts = [raw_indices(tensor).t(), raw_values(tensor.detach()), shape]
        self.works = _calls.start_allgather(self._parts, address, True)
        self._result: torch.Tensor | None = None

    def __call__(self) -> torch.Tensor:
        if self._result is None:
            indices, values, _ = _calls.results(self.works, self._parts)
            if self._divisor is not None:
                values = values / self._divisor
            self._result = torch.sparse_coo_tensor(
                indices.t().contiguous(), values, self._shape, check_invariants=False
            )
        return self._result
