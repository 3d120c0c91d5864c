"""The collectives of the back end of torch.distributed."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

from roundel import _core
from roundel._basics import Average, Sum
from roundel._calls import Arithmetic
from roundel._compat.torch import current_node, never_compiled
from roundel._process_sets import id_of
from roundel.torch._distributed import futures
from roundel.torch._distributed.arguments import (
    OPS_BY_HASH,
    Tensors,
    all_movable,
    arithmetic_of,
    is_async_call,
    is_gpu_half,
    movable,
    readable,
    readable_flat,
    single_tensor_list,
    writable,
)
from roundel.torch._distributed.call_order import extents_of
from roundel.torch._distributed.callers import calling_module
from roundel.torch._distributed.group import Group
from roundel.torch._distributed.work import Finished, Work, seconds_in
from roundel.torch._framework import FRAMEWORK
from roundel.torch._sparse import SparseAllreduce

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_SMALL_BUCKET = 1 << 20  # in bytes
_PYTHON_CALLS = distributed.all_reduce.__module__


def _uncompiled(cls: type[T]) -> type[T]:
    """Make the collectives `never_compiled`: C++ calls them from within compiled code."""
    for name, method in list(vars(cls).items()):
        if getattr(method, "__annotations__", {}).get("return") in (Work, Work | Finished):
            setattr(cls, name, never_compiled(method))
    return cls


def _in_call_order(method: F) -> F:
    """Make a collective wait for the earlier ones that use its tensors: see call_order.py."""

    @functools.wraps(method)
    def call(self: "Collectives", *args: Any, **kwargs: Any) -> Any:
        if futures.pending:
            futures.keep_hooks_in_order()
        self.calls += 1
        unwaited = self._unwaited
        if not (unwaited.memory.by_call or is_async_call(args[-1] if args else None)):
            return method(self, *args, **kwargs)
        extents = [*extents_of((*args, *kwargs.values()))]
        unwaited.wait(unwaited.users_of(extents))
        work = method(self, *args, **kwargs)
        unwaited.note_memory(work, extents)
        return work

    return cast(F, call)


@_uncompiled
class Collectives(Group):
    """The collectives, under the names that PyTorch calls.

    They are unnamed, so they match in the order of the calls, as PyTorch expects. They write
    straight into the caller's tensors, unseen by autograd, as Gloo's and NCCL's do. FSDP counts on
    that.
    """

    def __init__(self, *group: Any) -> None:
        super().__init__(*group)
        # A process set orders its blocks by global rank, while a group may list its ranks in any
        # order.
        self._is_ascending = self._ranks == sorted(self._ranks)
        self.calls = 0  # TORCH_DISTRIBUTED_DEBUG=DETAIL compares it between the ranks
        # Keeps recent one-element allreduces alive. DDP's join() hands the Work of its count of
        # ranks to C++, which in older releases holds only the C++ part of that object.
        self._counts: deque[Work] = deque(maxlen=64)

    def allreduce(
        self, tensors: Tensors | Tensor, opts: Any = None, *, op: Any = None
    ) -> Work | Finished:
        if type(tensors) is list and len(tensors) == 1 and not getattr(opts, "asyncOp", True):
            # The fast path of a blocking all_reduce(). Creating a Work would cost more than a small
            # allreduce does, and each extra Python call would add about 10%.
            code, tensor = OPS_BY_HASH.get(hash(opts.reduceOp)), tensors[0]
            is_busy = self._unwaited.memory.by_call or self._unwaited.timeout or futures.pending
            if code is not None and not (
                is_busy or tensor.is_sparse or (tensor.is_cuda and is_gpu_half(tensors))
            ):
                self.calls += 1
                set_id = id_of(self._process_set)
                targets = [FRAMEWORK.writable(tensor, False)]
                _core.allreduce(targets, code, None, set_id, shapes_may_differ=True).wait()
                finished = Finished()
                finished.outputs = tensors
                return finished
        return self._allreduce(
            single_tensor_list(tensors), arithmetic_of(opts if op is None else op), opts
        )

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._allreduce(tensors, arithmetic_of(opts), opts)

    @_in_call_order
    def _allreduce(self, tensors: Tensors, how: Arithmetic, opts: Any) -> Work:
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], how)
        is_async, set_id = is_async_call(opts), id_of(self._process_set)
        targets, is_half = writable(tensors, is_async), is_gpu_half(tensors)
        is_left_to_wait = not is_async or _is_small_bucket(tensors)
        operation = _core.allreduce(
            targets,
            how[0],
            None,
            set_id,
            how[1],
            how[2],
            wait_follows=is_left_to_wait,
            is_compressed=is_half,
            shapes_may_differ=True,
        )
        work = Work([operation], tensors, self._unwaited)
        # Not for compiled code, which calls from C++: its CUDA graphs forbid other references to a
        # tensor.
        if is_async and tensors and tensors[0].numel() == 1 and calling_module() == _PYTHON_CALLS:
            self._counts.append(work)
        return work

    allreduce_sparse = allreduce

    @_in_call_order
    def reduce(self, tensors: Tensors, opts: Any) -> Work | Finished:
        is_root = opts.rootRank == self.rank()
        return self.allreduce(tensors if is_root else [one.clone() for one in tensors], opts)

    @_in_call_order
    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> Work:
        tensors, is_async, set_id = (
            single_tensor_list(tensors),
            is_async_call(opts),
            id_of(self._process_set),
        )
        root = self._ranks[opts if isinstance(opts, int) else opts.rootRank]
        targets = writable(all_movable(tensors), is_async)
        operation = _core.broadcast(targets, root, None, set_id, None, not is_async, None, True)
        return Work([operation], tensors, self._unwaited)

    @_in_call_order
    def barrier(self, opts: Any = None) -> Work:
        """It ends only once the group's earlier collectives have, which some programs count on."""
        earlier = self._unwaited.all()
        operation = _core.barrier(id_of(self._process_set), not is_async_call(opts))
        work = Work([operation], [], self._unwaited, earlier=earlier)
        work.seconds = seconds_in(getattr(opts, "timeout", None)) or work.seconds
        return work

    @_in_call_order
    def allgather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._allgather_lists(outputs, inputs, outputs[0], opts)

    @_in_call_order
    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Unlike allgather(), it takes a list of outputs for each rank."""
        lists = [*zip(*outputs, strict=True)]
        return self._allgather_lists(lists, inputs, [*itertools.chain(*outputs)], opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [source], opts)

    @_in_call_order
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        if not self._is_ascending:
            return self._allgather_lists([*map(self._parts_of, outputs)], inputs, outputs, opts)
        is_async, set_id = is_async_call(opts), id_of(self._process_set)
        sources, targets = (
            readable_flat(all_movable(inputs), is_async),
            writable(all_movable(outputs), is_async),
        )
        operation = _core.allgather_into(sources, targets, None, None, set_id, not is_async)
        return Work([operation], outputs, self._unwaited)

    @_in_call_order
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        is_async, operations = is_async_call(opts), []
        for output, parts in zip(writable(outputs, is_async), inputs, strict=True):
            self._check_count(parts)
            targets = [output if at == self.rank() else None for at in range(len(parts))]
            sources = readable(parts, is_async)
            operations.append(
                self._reduce_scatter(sources, targets, self._ranks, opts, is_gpu_half(parts))
            )
        return Work(operations, outputs, self._unwaited)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    @_in_call_order
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        if not self._is_ascending:
            return self.reduce_scatter(outputs, [*map(self._parts_of, inputs)], opts)
        sources, targets = (
            readable_flat(inputs, is_async_call(opts)),
            writable(outputs, is_async_call(opts)),
        )
        operation = self._reduce_scatter(sources, targets, None, opts, is_gpu_half(inputs))
        return Work([operation], outputs, self._unwaited)

    @_in_call_order
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._alltoall(outputs, inputs, outputs, opts)

    @_in_call_order
    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_rows: list[int],
        source_rows: list[int],
        opts: Any = None,
    ) -> Work:
        if self._is_ascending and not (output_rows or source_rows):
            is_async, set_id = is_async_call(opts), id_of(self._process_set)
            flat, whole = (
                readable_flat([movable(source)], is_async),
                writable([movable(output)], is_async),
            )
            operation = _core.alltoall_into(flat, whole, None, None, set_id, not is_async)
            return Work([operation], [output], self._unwaited)
        targets = output.split(output_rows) if output_rows else self._parts_of(output)
        sources = source.split(source_rows) if source_rows else self._parts_of(source)
        return self._alltoall(targets, sources, [output], opts)

    @_in_call_order
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        targets = outputs[0] if opts.rootRank == self.rank() else self._only(None, inputs[0])
        return self._alltoall(targets, self._only(opts.rootRank, inputs[0]), targets, opts)

    @_in_call_order
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        sources = inputs[0] if opts.rootRank == self.rank() else self._only(None, outputs[0])
        return self._alltoall(self._only(opts.rootRank, outputs[0]), sources, outputs, opts)

    def gather_single(self, output: Tensor, source: Tensor, opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        return self.gather([self._parts_of(output)] if is_root else [], [source], opts)

    # The names that older releases call.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _allreduce_sparse(self, tensor: Tensor, arithmetic: Arithmetic) -> Work:
        if arithmetic not in ((Sum, 1.0, 1.0), (Average, 1.0, 1.0)):
            raise ValueError("a sparse tensor can be reduced with SUM or AVG only")
        if arithmetic[0] == Average and not (tensor.is_floating_point() or tensor.is_complex()):
            raise ValueError(
                f"the average of a sparse {tensor.dtype} tensor is in floats, and cannot be "
                "written in place; use SUM, or convert the tensor first"
            )
        total = SparseAllreduce(tensor, arithmetic[0], (None, self._process_set))

        @torch.no_grad()
        def deliver() -> None:
            tensor.copy_(total().coalesce())

        return Work(total.works, [tensor], self._unwaited, deliver)

    def _allgather_lists(
        self, lists: Sequence[Tensors], inputs: Tensors, outputs: Tensors, opts: Any
    ) -> Work:
        is_async, set_id, own = is_async_call(opts), id_of(self._process_set), self.rank()
        tensors: list[object] = []
        targets: list[object] = []
        for parts, source in zip(map(all_movable, lists), all_movable(inputs), strict=True):
            self._check_count(parts)
            fits = source.numel() == parts[own].numel()  # if not, the runtime tells every rank
            sent = FRAMEWORK.readable(
                source.reshape(parts[own].shape) if fits else source, is_async
            )
            blocks = writable(parts, is_async)
            tensors += [*blocks[:own], sent, *blocks[own + 1 :]]
            targets += blocks
        peers = self._ranks * len(inputs)
        operation = _core.allgather_into(tensors, targets, peers, None, set_id, not is_async)
        return Work([operation], outputs, self._unwaited)

    def _reduce_scatter(
        self,
        sources: list[object],
        targets: list[object],
        peers: list[int] | None,
        opts: Any,
        is_half: bool,
    ) -> _core.Work:
        (op, before, after), set_id = arithmetic_of(opts), id_of(self._process_set)
        return _core.reducescatter_into(
            sources,
            targets,
            peers,
            op,
            None,
            set_id,
            before,
            after,
            not is_async_call(opts),
            is_half,
        )

    def _alltoall(self, targets: Tensors, sources: Tensors, outputs: Tensors, opts: Any) -> Work:
        self._check_count(sources)
        self._check_count(targets)
        is_async, set_id = is_async_call(opts), id_of(self._process_set)
        sent, received = (
            readable(all_movable(sources), is_async),
            writable(all_movable(targets), is_async),
        )
        operation = _core.alltoall_into(sent, received, self._ranks, None, set_id, not is_async)
        return Work([operation], outputs, self._unwaited)

    def _parts_of(self, tensor: Tensor) -> Tensors:
        """Split a tensor into a view for each rank."""
        if tensor.ndim and len(tensor) % self.size() == 0:
            return tensor.tensor_split(self.size())
        return tensor.view(self.size(), tensor.numel() // self.size()).unbind()

    def _only(self, group_rank: int | None, tensor: Tensor) -> Tensors:
        return [tensor if one == group_rank else tensor.new_empty(0) for one in range(self.size())]

    def _check_count(self, tensors: Tensors) -> None:
        if len(tensors) != self.size():
            raise ValueError(
                f"the list has {len(tensors)} tensors, for {self.size()} ranks. Pass one tensor "
                "for each rank of the group"
            )


def _is_small_bucket(tensors: Tensors) -> bool:
    """Whether this is a DDP bucket so small that waking the coordinator thread would not pay.

    It is then reduced when the backward pass ends, by the thread that waits for it.
    """
    is_small = len(tensors) == 1 and not tensors[0].is_cuda and tensors[0].nbytes < _SMALL_BUCKET
    return is_small and current_node() is not None
