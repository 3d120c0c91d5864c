"""Every use of PyTorch's private API, for PyTorch 2.1 and later.

Names that are used in every step are aliases or `attrgetter`s, to avoid a Python call.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.modules import batchnorm
from torch.nn.modules import module as _module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.torch_version import TorchVersion
from torch.utils import _pytree
from torch.utils.data import dataloader

P = ParamSpec("P")
R = TypeVar("R")

# Autograd. DDP and FSDP rest on these too.

current_task = torch._C._current_graph_task_id  # the number of the backward pass, or -1 outside one
current_node = torch._C._current_autograd_node
# A callback queued by a callback runs after all those queued during the pass.
queue_callback = torch.autograd.Variable._execution_engine.queue_callback

# Tensors

from_dlpack_capsule = torch._C._from_dlpack  # torch.from_dlpack(), without its Python wrapper
version_of: Callable[[Tensor], int] = attrgetter("_version")  # it counts in-place writes
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")  # None unless it is a view


def _increment_each_version(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():  # those have no version
            torch.autograd.graph.increment_version(tensor)


# Bumps the version counters after a write that PyTorch has not seen. Older releases take one tensor
# at a time.
increment_versions: Callable[[Sequence[Tensor]], None] = (
    torch._C._increment_version if torch.__version__ >= "2.6" else _increment_each_version
)
# Unlike indices() and values(), these work on a sparse tensor that is not coalesced.
raw_indices: Callable[[Tensor], Tensor] = methodcaller("_indices")
raw_values: Callable[[Tensor], Tensor] = methodcaller("_values")
foreach_norm: Callable[[list[Tensor]], Sequence[Tensor]] = torch._foreach_norm
foreach_copy: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_
tree_map_only = _pytree.tree_map_only
# The count of references to the storage at an address. PyTorch 2.1 lacks it.
storage_use_count: Callable[[int], int] | None = getattr(torch._C, "_storage_Use_Count", None)
storage_address: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
# The current stream of a GPU, as compiled code asks for it: the public call builds an object.
# A build without CUDA lacks it, and has no tensor for which it would be called.
stream_address: Callable[[int], int] = vars(torch._C).get("_cuda_getCurrentRawStream")  # type: ignore[assignment]


def rebuilder_of(dtype: torch.dtype) -> tuple[Callable[..., Tensor], Any, tuple[Any, ...]]:
    """How a tensor is pickled: a function, a storage, and the arguments after its strides."""
    function, arguments = torch.empty(0, dtype=dtype, device="cpu").__reduce_ex__(2)[:2]
    return function, arguments[0], arguments[4:]


def parts_of_storage(storage: Any) -> tuple[type, int, torch.UntypedStorage]:
    """The class by which a file names a storage, the size of its elements, and its bytes."""
    if isinstance(storage, torch.UntypedStorage):
        return torch.UntypedStorage, 1, storage
    kind = getattr(torch, storage._pickle_storage_type())
    return kind, storage._element_size(), storage._untyped_storage


# Modules

BatchNorm = batchnorm._BatchNorm
NormBase = batchnorm._NormBase  # of batch norm and instance norm
# Unlike named_children(), this dict can be changed, and lists a shared child under each name.
children_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_modules")
# A module's own buffers by name, None included. Holding this dict does not hold its parameters.
buffers_of: Callable[[torch.nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
unsaved_buffers_of: Callable[[torch.nn.Module], set[str]] = attrgetter(
    "_non_persistent_buffers_set"
)
global_forward_pre_hooks: dict[int, Any] = _module._global_forward_pre_hooks
global_forward_hooks: dict[int, Any] = _module._global_forward_hooks


def checks_input(cls: type[R]) -> type[R]:
    """Makes BatchNorm's forward() call the subclass's `check_input()`."""
    cls._check_input_dim = vars(cls)["check_input"]  # type: ignore[attr-defined]
    return cls


# Optimizers

# The attributes in which an optimizer keeps its step hooks.
PRE_HOOKS, POST_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
HOOKS_SUFFIX = "_hooks"  # ends the names of all of an optimizer's hook dicts
global_step_hooks: list[dict[int, Any]] = [
    _global_optimizer_pre_hooks,
    _global_optimizer_post_hooks,
]


def is_scaling(scaler: Any) -> bool:
    """Whether a GradScaler is enabled. Unlike is_enabled(), it is safe after a failed __init__."""
    return getattr(scaler, "_enabled", False) and hasattr(scaler, "_scale")


def has_scaled(scaler: Any) -> bool:
    """Whether a GradScaler has scaled a loss yet."""
    return is_scaling(scaler) and scaler._scale is not None


# Data loaders

LoaderIterator = dataloader._BaseDataLoaderIter
# The attribute in which a loader keeps its iterator, and with it the persistent workers.
KEPT_ITERATOR = "_iterator"
# The property that gives a loader's batch sampler, or its sampler if it makes no batches.
INDEX_SAMPLER = "_index_sampler"


@contextlib.contextmanager
def tell_workers_at_reset(iterator: Any, message: object) -> Iterator[None]:
    """Persistent workers unpickle `message` as the next pass starts, before they read anything.

    It takes the place of a seed that only DataPipes use, and that is set anew for those.
    """
    attributes = {} if iterator is None else vars(iterator)
    attributes["_shared_seed"] = message
    try:
        yield
    finally:
        if attributes["_shared_seed"] is message:
            attributes["_shared_seed"] = None


def has_worker_ended(state: dict[str, Any]) -> bool:
    """Whether in a StatefulDataLoader's state a worker has read its stream to the end."""
    workers = state.get("_snapshot", {}).get("_worker_snapshots", {}).values()
    return any((one["fetcher_state"] or {}).get("fetcher_ended") for one in workers)


def batches_in_torchdata_state(state: dict[str, Any]) -> int | None:
    """Return how many batches a StatefulDataLoader had yielded, or None if it had finished."""
    if state["_iterator_finished"]:
        return None
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state["_num_yielded"])


class IteratorState(NamedTuple):
    """What the iterator of a DataLoader knows."""

    dataset: Any
    index_sampler: Any

    @staticmethod
    def of(iterator: Any) -> "IteratorState":
        return IteratorState(iterator._dataset, iterator._index_sampler)


def batches_yielded(iterator: Any) -> int:
    """Return how many batches an iterator has yielded, or 0 if it is still being constructed."""
    return getattr(iterator, "_num_yielded", 0)


# torch.compile

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
# The modules whose frames lie between a `never_compiled` function and its caller.
COMPILER_WRAPPERS = "torch._compile", "torch._dynamo.eval_frame"
_frames = torch._C._dynamo.eval_frame


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps torch.compile out of a function, where it would gain nothing and warn of much.

    This is torch.compiler.disable without its slow import. Where PyTorch allows, it also adds no
    wrapper, since one around each hook and call is a noticeable part of a small model's step.
    """
    if hasattr(_frames, "set_code_exec_strategy"):
        skip = _frames._FrameAction.SKIP  # for its own frame, and for all that it calls
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
        vars(function)["_torchdynamo_disable"] = True  # or a caller's graph would inline it
        return function
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


# Whether step hooks survive torch.compile. Before 2.4, its first use strips them from every
# optimizer class.
STEP_HOOKS_LAST = TorchVersion(torch.__version__) >= "2.4"


@functools.cache
def keep_step_hooks() -> None:
    """Before PyTorch 2.4, restore the step hooks that torch.compile strips from optimizers."""
    if STEP_HOOKS_LAST:
        return
    from torch._dynamo import eval_frame

    patcher, base = eval_frame.TorchPatcher, torch.optim.Optimizer
    strip = patcher.patch

    @functools.cache
    def strip_and_restore() -> None:
        strip()
        classes = (one for one in vars(torch.optim).values() if isinstance(one, type))
        for cls in classes:
            if issubclass(cls, base) and cls is not base:
                stock: Any = cls
                stock.step = base.profile_hook_step(stock.step)

    patcher.patch = staticmethod(strip_and_restore)  # type: ignore[assignment]
    if strip.cache_info().currsize:
        strip_and_restore()


# torch.distributed, which a build may lack


def gradients_held_by_fsdp(params: Sequence[Tensor]) -> dict[Tensor, Tensor | None]:
    """The local gradients that FSDP2 is keeping for a later pass to reduce.

    None stands for one that it has half reduced, or will not simply average.
    """
    held: dict[Tensor, Tensor | None] = {}
    for group, one in _fsdp_parameters_among(params):
        gradient = one.unsharded_accumulated_grad
        if gradient is None:
            gradient = getattr(vars(one).get("_unsharded_param"), "grad", None)
        factors = map(vars(group).get, ("gradient_divide_factor", "reduce_scatter_reduce_op"))
        if group._partial_reduce_output is not None:
            held[one.sharded_param] = None
        elif gradient is not None:
            is_plain = type(gradient) is Tensor and all(factor is None for factor in factors)
            held[one.sharded_param] = gradient if is_plain else None
    return held


def drop_gradients_held_by_fsdp(params: Sequence[Tensor]) -> None:
    for group, one in _fsdp_parameters_among(params):
        group._partial_reduce_output = None
        if "unsharded_accumulated_grad" in vars(one):
            one.unsharded_accumulated_grad = None
        if "_unsharded_param" in vars(one):
            one._unsharded_param.grad = None


def _fsdp_parameters_among(params: Sequence[Tensor]) -> Iterator[tuple[Any, Any]]:
    registry, wanted = sys.modules.get("torch.distributed._composable_state"), set(map(id, params))
    for module in list(registry._module_state_mapping) if registry else ():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                for one in group.fsdp_params:
                    if id(one.sharded_param) in wanted:
                        yield group, one


# PyTorch 2.15 also lets Python subclass Backend, but does not call the subclass for its name, its
# properties or its results.
HAS_PYTHON_BACKENDS = torch.distributed.is_available() and TorchVersion(torch.__version__) >= "2.16"
C10dBackend: Any = (
    torch._C._distributed_c10d.Backend if HAS_PYTHON_BACKENDS else type("NoBackend", (), {})
)
timeout_of: Callable[[Any], timedelta] = attrgetter("_timeout")  # in a back end's Options


def process_groups() -> list[Any]:
    """All the process groups that have been created and not destroyed."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def before_init_process_group(action: Callable[[], None]) -> None:
    """Has every call of `init_process_group()` run `action` first, for the rest of the process.

    A program may have imported the function by name already. So it stays the same object, and
    what changes is the function that its logging decorator calls.
    """
    decorated = torch.distributed.init_process_group
    cell = dict(zip(decorated.__code__.co_freevars, decorated.__closure__ or (), strict=True))[
        "func"
    ]
    inner = cell.cell_contents

    @functools.wraps(inner)
    def call(*args: Any, **kwargs: Any) -> Any:
        action()
        return inner(*args, **kwargs)

    cell.cell_contents = call


def around_store_creation(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the function that makes the TCPStore of env:// and tcp://.

    Its arguments begin with the host, the port, the rank and the size.
    """
    module: Any = sys.modules["torch.distributed.rendezvous"]
    module._create_c10d_store = wrap(module._create_c10d_store)


def around_group_creation(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the function that makes every process group, and returns it with its store.

    Its arguments begin with the size, the rank, the global ranks (none for the default group), the
    back end and the store. The store that it returns is None on a rank outside the group.
    """
    module: Any = torch.distributed.distributed_c10d
    module._new_process_group_helper = wrap(module._new_process_group_helper)


def backends_by_device(backend: str) -> dict[str, str]:
    """What a name such as "gloo", "undefined" or "cpu:gloo,cuda:nccl" means on this host."""
    config = torch.distributed.distributed_c10d.BackendConfig(backend)
    return {device: str(name) for device, name in config.get_device_backend_map().items()}


def rename_backend(group: Any, backend: str) -> None:
    """Sets what get_backend() and get_backend_config() answer, and what subgroups inherit."""
    c10d = torch.distributed.distributed_c10d
    c10d._world.pg_map[group] = backend, c10d._world.pg_map[group][1]
    c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(backend))


def backend_name_of(group: Any, device: torch.device) -> str:
    """The name of what really carries a group's tensors on a device."""
    return str(group._get_backend(device).name())


def around_future_wait(wrap: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> None:
    """Wraps wait() in the class of every future, those from C++ and from then() included."""
    base: Any = torch._C.Future
    base.wait = wrap(base.wait)


def replace_builtin_hook(name: str, hook: Callable[..., Any]) -> None:
    """Has DDP take `hook` for one of its BuiltinCommHookType, on a group that Roundel carries."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    register = ddp._register_builtin_comm_hook

    @functools.wraps(register)
    def register_either(model: Any, kind: Any) -> None:
        group = model.process_group
        if kind.name != name or backend_name_of(group, model.device) != "roundel":
            register(model, kind)
            return
        model.register_comm_hook(group, hook)
        model.logger._set_comm_hook_name(str(kind))

    ddp._register_builtin_comm_hook = register_either


def with_source_rank(cls: type[R]) -> type[R]:
    """Gives the `source_rank` of a Work that is written in Python the name that recv() calls."""
    work: Any = cls
    work._source_rank = work.source_rank
    return cls


def with_sequence_numbers(cls: type[R]) -> type[R]:
    """Lets PyTorch ask a back end for its `calls`, the number of collectives so far."""
    backend: Any = cls
    backend._get_sequence_number_for_group = lambda self: self.calls
    return cls


def with_private_methods(cls: type[R]) -> type[R]:
    """Adds the private methods that PyTorch calls to a ProcessGroup that is written in Python."""

    def device_types(group: Any) -> list[torch.device]:
        # While the group is being created, a device here would make PyTorch attach a flight
        # recorder, which needs a back end written in C++.
        is_created = group in torch.distributed.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if is_created else []

    def get_backend(group: Any, device: torch.device) -> Any:
        return SimpleNamespace(name=group.name, supports_splitting=False, supports_coalescing=False)

    calls: Any = cls
    for name, method in {
        "_allgather_base": calls.all_gather_single,  # older releases call these two
        "_reduce_scatter_base": calls.reduce_scatter_single,
        "_set_group_desc": calls.set_description,
        "_device_types": property(device_types),
        "_get_backend": get_backend,
    }.items():
        setattr(cls, name, method)
    return cls
