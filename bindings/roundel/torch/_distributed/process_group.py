"""A torch.distributed process group whose collectives are Roundel's."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, distributed

from roundel import _core
from roundel._basics import Average, Max, Min, Product, Sum
from roundel._calls import Address, Arithmetic, Calls
from roundel._compat.torch import never_compiled, with_private_methods
from roundel._process_sets import ProcessSet, id_of
from roundel.torch._distributed.work import Work
from roundel.torch._framework import FRAMEWORK
from roundel.torch._sparse import SparseAllreduce

T = TypeVar("T")
Tensors = Sequence[Tensor]

_OPS = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product}

# These hide their writes from autograd, as Gloo and NCCL do. FSDP counts on that.
_calls = Calls(FRAMEWORK)


def _uncompiled(cls: type[T]) -> type[T]:
    """Make the collectives `never_compiled`: C++ calls them from within compiled code."""
    for name, method in list(vars(cls).items()):
        if getattr(method, "__annotations__", {}).get("return") is Work:
            setattr(cls, name, never_compiled(method))
    return cls


# The base's stubs describe overloads that PyTorch itself never calls.
# mypy: disable-error-code="override, assignment"
@with_private_methods
@_uncompiled
class RoundelProcessGroup(distributed.ProcessGroup):
    """The process group of the back end "roundel".

    Its operations are unnamed, so they match in the order of the calls, as PyTorch expects.
    """

    def __init__(self, process_set: ProcessSet, ranks: list[int], name: str) -> None:
        """`ranks` are the global ranks, in the order of their group ranks."""
        super().__init__(ranks.index(_core.placement().rank), len(ranks))
        self._process_set = process_set
        self._address: Address = None, process_set
        self._ranks = ranks
        self._ascending = sorted(range(len(ranks)), key=ranks.__getitem__)  # a process set's order
        self._name = name
        self._description = "undefined"
        self._undelivered: dict[object, Work] = {}
        # Keeps recent one-element allreduces alive. DDP's join() hands the Work of its count of
        # ranks to C++, which holds only the C++ part of that object.
        self._counts: deque[Work] = deque(maxlen=64)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, *, op: Any = None) -> Work:
        tensors, arithmetic = _listed(tensors), _arithmetic_of(opts if op is None else op)
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], arithmetic)
        operation = _calls.start_allreduce(
            tensors, None, arithmetic, *self._address, _is_async(opts)
        )
        work = Work([operation], tensors)
        if tensors and tensors[0].numel() == 1 and _is_async(opts):
            self._counts.append(work)
        return work

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        return self.allreduce(tensors if is_root else [one.clone() for one in tensors], opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> Work:
        tensors, is_async = _listed(tensors), _is_async(opts)
        root = self._ranks[opts if isinstance(opts, int) else opts.rootRank]
        start = _calls.start_broadcast
        return Work([start(one, None, root, self._address, is_async) for one in tensors], tensors)

    def barrier(self, opts: Any = None) -> Work:
        undelivered, self._undelivered = self._undelivered, {}
        for work in undelivered.values():
            with contextlib.suppress(_core.CollectiveError):  # the caller's own wait() raises it
                work.wait()
        return Work([_core.barrier(id_of(self._process_set))], [])

    def allgather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._allgather(outputs, inputs, outputs[0], opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._allgather([self._parts_of(one) for one in outputs], inputs, outputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        if any(part.numel() != parts[0].numel() for parts in inputs for part in parts):
            raise ValueError("reduce_scatter: the tensors of the list must be of one size")
        return self._reduce_scatter(outputs, [self._concatenated(parts) for parts in inputs], opts)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        if self._ranks != self._process_set.ranks:
            return self.reduce_scatter(outputs, [self._parts_of(one) for one in inputs], opts)
        return self._reduce_scatter(outputs, [one.reshape(-1) for one in inputs], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._alltoall(outputs, inputs, outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_rows: list[int],
        source_rows: list[int],
        opts: Any = None,
    ) -> Work:
        targets = output.split(output_rows) if output_rows else self._parts_of(output)
        sources = source.split(source_rows) if source_rows else self._parts_of(source)
        return self._alltoall(targets, sources, [output], opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        targets = outputs[0] if opts.rootRank == self.rank() else self._only(None, inputs[0])
        return self._alltoall(targets, self._only(opts.rootRank, inputs[0]), targets, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        sources = inputs[0] if opts.rootRank == self.rank() else self._only(None, outputs[0])
        return self._alltoall(self._only(opts.rootRank, outputs[0]), sources, outputs, opts)

    def send(self, *_arguments: object) -> NoReturn:
        raise NotImplementedError(
            "the roundel back end has collectives only. For send and recv, pass them a group from "
            'torch.distributed.new_group(backend="gloo")'
        )

    recv = recv_anysource = send

    # The names that older releases call.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def shutdown(self) -> None:
        process_set = self._process_set
        if process_set.process_set_id and _core.is_initialized():
            _core.remove_process_group(process_set.process_set_id)
            process_set.process_set_id = None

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

    def _allreduce_sparse(self, tensor: Tensor, arithmetic: Arithmetic) -> Work:
        if arithmetic not in ((Sum, 1.0, 1.0), (Average, 1.0, 1.0)):
            raise ValueError("a sparse tensor can be reduced with SUM or AVG only")
        if arithmetic[0] == Average and not (tensor.is_floating_point() or tensor.is_complex()):
            raise ValueError(
                f"the average of a sparse {tensor.dtype} tensor is in floats, and cannot be "
                "written in place; use SUM, or convert the tensor first"
            )
        total = SparseAllreduce(tensor, arithmetic[0], self._address)

        @torch.no_grad()
        def deliver() -> None:
            tensor.copy_(total().coalesce())

        return self._delivering(total.works, [tensor], deliver)

    def _allgather(
        self, targets: Sequence[Tensors], inputs: Tensors, outputs: Tensors, opts: Any
    ) -> Work:
        flat = [one.reshape(-1) for one in inputs]
        operations = _calls.start_allgather(flat, self._address, _is_async(opts))

        def deliver() -> None:
            for operation, like, parts in zip(operations, flat, targets, strict=True):
                self._spread(operation, like, parts)

        return self._delivering(operations, outputs, deliver)

    def _reduce_scatter(self, outputs: Tensors, flat: Tensors, opts: Any) -> Work:
        for output, source in zip(outputs, flat, strict=True):
            if output.numel() * self.size() != source.numel():
                raise ValueError(
                    f"reduce_scatter: the input has {source.numel()} elements, which is not "
                    f"{self.size()} times the output's {output.numel()}"
                )
        arithmetic, is_async = _arithmetic_of(opts), _is_async(opts)
        operations = _calls.start_reducescatter(flat, arithmetic, self._address, is_async)

        def deliver() -> None:
            for output, rows in zip(outputs, _calls.results(operations, flat), strict=True):
                _fill(output, rows)

        return self._delivering(operations, outputs, deliver)

    def _alltoall(self, targets: Tensors, sources: Tensors, outputs: Tensors, opts: Any) -> Work:
        flat, counts = self._concatenated(sources), [sources[at].numel() for at in self._ascending]
        operation = _calls.start_alltoall(flat, counts, self._address, _is_async(opts))
        return self._delivering(
            [operation], outputs, lambda: self._spread(operation, flat, targets)
        )

    def _delivering(
        self, operations: Sequence[_core.Work], outputs: Tensors, deliver: Callable[[], None]
    ) -> Work:
        """Return a Work whose wait() calls `deliver` to fill the outputs.

        barrier() does so too, since some programs end their asynchronous calls with one and never
        wait.
        """

        def deliver_and_forget() -> None:
            self._undelivered.pop(deliver, None)
            deliver()

        work = self._undelivered[deliver] = Work(operations, outputs, deliver_and_forget)
        return work

    def _concatenated(self, parts: Tensors) -> Tensor:
        self._check_count(parts)
        return torch.cat([parts[at].detach().reshape(-1) for at in self._ascending])

    def _spread(self, operation: _core.Work, like: Tensor, targets: Tensors) -> None:
        self._check_count(targets)
        parts = FRAMEWORK.adopt(operation, like).split(operation.rows_from())
        for at, part in zip(self._ascending, parts, strict=True):
            if part.numel() != targets[at].numel():
                raise ValueError(
                    f"rank {self._ranks[at]} sent {part.numel()} elements, but the tensor that is "
                    f"to take them has {targets[at].numel()}"
                )
            _fill(targets[at], part)

    def _parts_of(self, tensor: Tensor) -> Tensors:
        """Split a tensor into a view for each rank."""
        if tensor.ndim and len(tensor) % self.size() == 0:
            return tensor.tensor_split(self.size())
        return tensor.view(self.size(), math.prod(tensor.shape) // self.size()).unbind()

    def _only(self, group_rank: int | None, tensor: Tensor) -> Tensors:
        return [tensor if one == group_rank else tensor.new_empty(0) for one in range(self.size())]

    def _check_count(self, tensors: Tensors) -> None:
        if len(tensors) != self.size():
            raise ValueError(f"the list has {len(tensors)} tensors, for {self.size()} ranks")


def _listed(tensors: Tensors | Tensor) -> Tensors:
    """Wrap a bare tensor in a list. Direct callers of the group, as DDP's join(), may pass one."""
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _fill(target: Tensor, flat: Tensor) -> None:
    target.data.copy_(flat.view(target.shape))  # autograd sees no other back end's writes either


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _arithmetic_of(opts: Any) -> Arithmetic:
    if opts is None:
        return Sum, 1.0, 1.0
    op = getattr(opts, "reduceOp", opts)  # a program that calls the group itself may pass the op
    name = getattr(op, "op", op).name
    if name == "PREMUL_SUM":
        return Sum, float(op.__getstate__()[1]), 1.0
    if name not in _OPS:
        raise ValueError(f"the roundel back end has no {name}, but only {', '.join(_OPS)}")
    return _OPS[name], 1.0, 1.0
