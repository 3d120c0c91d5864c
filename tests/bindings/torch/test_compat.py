"""What Roundel relies on in each private name of PyTorch."""

import copy
import inspect
import os
import sys
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

import roundel.torch as hvd
from roundel._compat import torch as compat
from support import launch
from support.ranks import TWO, on
from support.training import torch_distributed


def test_autograd_numbers_its_passes_and_runs_callbacks_at_their_end():
    seen, tasks = [], []

    def outer_callback():
        seen.append(("outer", compat.current_node()))
        compat.queue_callback(lambda: seen.append("inner"))

    def hook(_gradient):
        tasks.append(compat.current_task())
        seen.append(compat.current_node() is not None)
        compat.queue_callback(outer_callback)
        compat.queue_callback(lambda: seen.append("second"))

    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(hook)
    for _ in range(2):
        (weight * 2).backward()
    assert seen == [True, ("outer", None), "second", "inner"] * 2
    assert compat.current_task() == -1 < tasks[0] < tasks[1]


def test_a_capsule_becomes_a_tensor_without_a_copy():
    tensor = torch.ones(2)
    same = compat.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(tensor))
    assert same.data_ptr() == tensor.data_ptr()


def test_the_version_counts_writes_in_place():
    tensor = torch.ones(2)
    before = compat.version_of(tensor)
    tensor.sum()
    assert compat.version_of(tensor) == before
    tensor.mul_(1)
    assert compat.version_of(tensor) > before


def test_versions_can_be_incremented_and_an_inference_tensor_is_passed_over():
    with torch.inference_mode():
        unversioned = torch.ones(1)
    tensors = torch.ones(1), torch.ones(1)
    compat.increment_versions((unversioned, *tensors))
    assert list(map(compat.version_of, tensors)) == [1, 1]


def test_a_view_of_a_view_has_the_first_tensor_as_its_base():
    tensor = torch.ones(2)
    assert compat.base_of(tensor[None][0]) is tensor
    assert compat.base_of(tensor) is None


def test_a_sparse_tensor_shows_its_parts_uncoalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [3], check_invariants=False)
    assert compat.raw_indices(tensor).tolist() == [[1, 1]]
    assert compat.raw_values(tensor).tolist() == [2, 3]


def test_foreach_norm_gives_the_2_norm_of_each():
    assert list(map(float, compat.foreach_norm([torch.tensor([3.0, 4]), torch.ones(1)]))) == [5, 1]


def test_tree_map_only_leaves_other_leaves():
    assert compat.tree_map_only(int, str, {"a": [1, 2.0]}) == {"a": ["1", 2.0]}


@pytest.mark.skipif(torch.__version__ < "2.2", reason="it cannot count")
def test_a_view_counts_as_a_use_of_the_storage():
    def uses():
        return compat.storage_use_count(compat.storage_address(tensor.untyped_storage()))

    tensor = torch.ones(2)
    assert uses() == 2
    view = tensor[None]
    assert uses() == 3
    del view


@pytest.mark.skipif(torch.version.cuda is None, reason="a build without CUDA")
def test_the_address_of_the_current_stream():
    assert callable(compat.stream_address)
    if torch.cuda.is_available():
        with torch.cuda.stream(stream := torch.cuda.Stream(0)):
            assert compat.stream_address(0) == stream.cuda_stream


def test_the_bases_of_the_norm_layers():
    for kind in nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm:
        assert issubclass(kind, compat.BatchNorm)
    assert issubclass(compat.BatchNorm, compat.NormBase)
    assert issubclass(nn.InstanceNorm2d, compat.NormBase)
    assert not issubclass(nn.InstanceNorm2d, compat.BatchNorm)


def test_batch_norm_asks_a_subclass_to_check_its_input():
    @compat.checks_input
    class Layer(compat.BatchNorm):
        def check_input(self, batch):
            raise LookupError(batch.shape)

    with pytest.raises(LookupError):
        Layer(2)(torch.ones(3, 2))


def test_children_are_listed_under_every_name_and_can_be_replaced():
    shared, other = nn.ReLU(), nn.Tanh()
    model = nn.Sequential(shared, shared)
    assert dict(compat.children_of(model)) == {"0": shared, "1": shared}
    compat.children_of(model)["1"] = other
    assert model[1] is other


def test_global_forward_hooks_can_be_added_to_their_tables(monkeypatch):
    seen = []
    monkeypatch.setitem(compat.global_forward_pre_hooks, -1, lambda *call: seen.append(len(call)))
    monkeypatch.setitem(compat.global_forward_hooks, -1, lambda *call: seen.append(len(call)))
    nn.ReLU()(torch.ones(1))
    assert seen == [2, 3]


def test_step_hooks_are_kept_in_these_tables():
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)
    optimizer.register_step_pre_hook(min)
    optimizer.register_step_post_hook(max)
    optimizer.register_state_dict_pre_hook(abs)
    tables = {
        name: [*one.values()]
        for name, one in vars(optimizer).items()
        if name.endswith(compat.HOOKS_SUFFIX)
    }
    assert (tables[compat.PRE_HOOKS], tables[compat.POST_HOOKS]) == ([min], [max])
    assert [abs] in tables.values()
    with register_optimizer_step_pre_hook(min), register_optimizer_step_post_hook(max):
        assert [[*table.values()][-1] for table in compat.global_step_hooks] == [min, max]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it needs a GPU")
def test_a_scaler_tells_whether_it_has_scaled():
    scaler = torch.amp.GradScaler("cpu")
    assert not compat.has_scaled(scaler)
    scaler.scale(torch.ones(1))
    assert compat.has_scaled(scaler)
    assert compat.is_scaling(scaler)
    for other in torch.amp.GradScaler("cpu", enabled=False), object.__new__(type(scaler)):
        assert not compat.is_scaling(other)
        assert not compat.has_scaled(other)


def test_a_loaders_iterator_shows_what_it_reads_and_how_far():
    loader = DataLoader(range(8), batch_size=2)
    iterator = iter(loader)
    next(iterator)
    assert isinstance(iterator, compat.LoaderIterator)
    assert type(iterator).__next__ is compat.LoaderIterator.__next__
    assert compat.batches_yielded(iterator) == 1
    assert compat.IteratorState.of(iterator) == (loader.dataset, loader.batch_sampler)


def test_a_loader_keeps_its_persistent_workers_in_one_attribute():
    loader = DataLoader(range(1), num_workers=1, persistent_workers=True)
    assert getattr(loader, compat.KEPT_ITERATOR) is None
    iterator = iter(loader)
    assert getattr(loader, compat.KEPT_ITERATOR) is iterator
    assert isinstance(iterator, compat.LoaderIterator)
    assert type(iterator).__next__ is compat.LoaderIterator.__next__


def test_a_loader_takes_its_indices_from_one_property():
    batched, unbatched = DataLoader(range(4), 2), DataLoader(range(4), None)
    assert getattr(batched, compat.INDEX_SAMPLER) is batched.batch_sampler
    assert getattr(unbatched, compat.INDEX_SAMPLER) is unbatched.sampler
    other = copy.copy(batched)
    other.__class__ = type("Other", (DataLoader,), {compat.INDEX_SAMPLER: [[3, 0]]})
    assert [batch.tolist() for batch in other] == [[3, 0]]


class Exported(IterableDataset):
    def __iter__(self):
        return iter([os.environ.get("MESSAGE", "none")])


class Export:
    def __reduce__(self):
        return exec, ("import os; os.environ['MESSAGE'] = 'unpickled'",)


def test_persistent_workers_unpickle_a_message_before_they_start_a_stream():
    loader = DataLoader(Exported(), None, num_workers=1, persistent_workers=True)
    assert list(loader) == ["none"]
    with compat.tell_workers_at_reset(getattr(loader, compat.KEPT_ITERATOR), Export()):
        assert list(loader) == ["unpickled"]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_torchdata_library_tells_how_far_a_pass_has_got(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(3), num_workers=workers, snapshot_every_n_steps=2)
    assert [compat.batches_in_torchdata_state(loader.state_dict()) for _ in loader] == [1, 2, 3]
    assert compat.batches_in_torchdata_state(loader.state_dict()) is None


def test_the_torchdata_library_tells_that_a_worker_has_reached_the_end():
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(ChainDataset([Exported()] * 3), 2, num_workers=1)
    assert [compat.has_worker_ended(loader.state_dict()) for _ in loader] == [False, True]


def test_a_module_keeps_its_buffers_in_a_dict_and_copies_go_in_one_call():
    module = nn.Module()
    module.register_buffer("saved", None)
    module.register_buffer("unsaved", torch.zeros(2), persistent=False)
    table = compat.buffers_of(module)
    module.saved = torch.zeros(1)
    assert [*table] == ["saved", "unsaved"]
    assert compat.unsaved_buffers_of(module) == {"unsaved"}
    compat.foreach_copy([*table.values()], torch.arange(3).double().split([1, 2]))
    assert (module.saved.tolist(), module.unsaved.tolist()) == ([0], [1, 2])


def test_an_action_comes_before_init_process_group_however_it_was_imported():
    calls, imported = [], distributed.init_process_group
    compat.before_init_process_group(lambda: calls.append(distributed.is_initialized()))
    imported("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    distributed.destroy_process_group()
    assert calls == [False]


def test_the_store_of_a_rendezvous_is_made_by_the_function_that_is_wrapped(monkeypatch):
    module = sys.modules["torch.distributed.rendezvous"]
    monkeypatch.setattr(module, "_create_c10d_store", module._create_c10d_store)  # to put it back
    compat.around_store_creation(lambda _create: lambda *arguments: arguments[:4])
    store, *_ = next(distributed.rendezvous("tcp://nowhere.invalid:7", rank=1, world_size=2))
    assert store == ("nowhere.invalid", 7, 1, 2)


def test_groups_are_made_by_the_function_that_is_wrapped_and_can_be_renamed(monkeypatch):
    c10d, seen = distributed.distributed_c10d, []
    monkeypatch.setattr(c10d, "_new_process_group_helper", c10d._new_process_group_helper)
    compat.around_group_creation(
        lambda create: lambda *args, **kwargs: seen.append(args[:4]) or create(*args, **kwargs)
    )
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        group = distributed.new_group([0])
        assert seen == [(1, 0, [], "gloo"), (1, 0, [0], "gloo")]
        compat.rename_backend(group, "cpu:gloo")
        assert distributed.get_backend(group) == distributed.get_backend_config(group) == "cpu:gloo"
        assert compat.backend_name_of(group, torch.device("cpu")) == "gloo"
    finally:
        distributed.destroy_process_group()
    assert compat.backends_by_device("cpu:gloo,cuda:nccl") == {"cpu": "gloo", "cuda": "nccl"}


@pytest.mark.skipif(not compat.HAS_PYTHON_BACKENDS, reason="it has no such class")
def test_a_back_end_in_python_is_asked_for_its_calls_and_its_options_have_a_timeout():
    @compat.with_sequence_numbers
    class Counting(compat.C10dBackend):
        calls = 7

    assert compat.C10dBackend._get_sequence_number_for_group(Counting(0, 1)) == 7
    options = compat.C10dBackend.Options("a", timeout=timedelta(seconds=3))
    assert compat.timeout_of(options).seconds == 3


def test_a_work_is_asked_for_its_source_by_a_private_name():
    @compat.with_source_rank
    class Received(distributed.Work):
        def source_rank(self):
            return 3

    assert Received()._source_rank() == 3
    assert "._source_rank()" in inspect.getsource(distributed.recv)


def test_every_future_waits_in_the_method_that_is_wrapped(monkeypatch):
    monkeypatch.setattr(torch._C.Future, "wait", torch._C.Future.wait)
    compat.around_future_wait(lambda wait: lambda future: ("wrapped", wait(future)))
    future = torch.futures.Future()
    future.set_result(1)
    assert future.then(lambda _: 2).wait() == ("wrapped", 2)
    assert future.wait()[-1] == 1


@pytest.mark.skipif(compat.STEP_HOOKS_LAST, reason="newer releases strip nothing")
@pytest.mark.parametrize("order", ["keep, compile", "compile, keep"])
def test_step_hooks_outlast_the_first_use_of_torch_compile(order):
    program = f"""
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from roundel._compat import torch as compat

keep, compile = compat.keep_step_hooks, lambda: torch.compile(torch.sin, backend="eager")
weights = [torch.ones(1)]
older = torch.optim.SGD(weights, 0.1)
for action in {order}:
    action()
register_optimizer_step_pre_hook(lambda optimizer, *_: print(type(optimizer).__name__))
older.step()
torch.optim.Adam(weights).step()
"""
    assert launch.succeed([sys.executable, "-c", program]).split()[-2:] == ["SGD", "Adam"]


def test_torch_compile_stays_out_of_a_function_that_is_never_compiled():
    callers = []

    @compat.never_compiled
    def plain(tensor):
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        modules = (frame.f_globals["__name__"] for frame in frames)
        wrappers = "roundel.", *compat.COMPILER_WRAPPERS
        callers.append(next(one for one in modules if not one.startswith(wrappers)))
        return tensor + 10 * compat.is_compiling()

    @torch.compile(backend="eager")
    def compiled(tensor):
        return plain(tensor + compat.is_compiling())

    assert compiled(torch.zeros(1)).item() == 1
    assert callers == [__name__]


@on(TWO)
def test_pytorch_lists_a_process_group_and_finds_its_private_methods():
    @compat.with_private_methods
    class Bare:
        all_gather_single = reduce_scatter_single = set_description = None

    # Each must still be a method of PyTorch's, where the release has it at all.
    added = {name for name in vars(Bare) if name[0] == "_" != name[1]}
    lacking = {name for name in added if not hasattr(distributed.ProcessGroup, name)}
    assert lacking <= ({"_set_group_desc"} if torch.__version__ < "2.4" else set())

    distributed.init_process_group("roundel", "roundel://")
    assert distributed.group.WORLD in compat.process_groups()
    gathered = torch.zeros(2)
    distributed.group.WORLD._allgather_base(gathered, torch.tensor([float(hvd.rank())])).wait()
    assert gathered.tolist() == [0, 1]
    assert {one.type for one in distributed.group.WORLD._device_types} == {"cpu", "cuda"}
    distributed.destroy_process_group()
    assert compat.process_groups() == []


@on(TWO)
@torch_distributed()
def test_a_hook_in_python_takes_the_place_of_a_builtin_one():
    ddp, hook = nn.parallel.DistributedDataParallel, mock.Mock()
    model = ddp(nn.Linear(1, 1))
    with (
        mock.patch.object(ddp, "_register_builtin_comm_hook", ddp._register_builtin_comm_hook),
        mock.patch.object(ddp, "register_comm_hook") as register,
    ):
        compat.replace_builtin_hook("ALLREDUCE", hook)
        model._register_builtin_comm_hook(distributed.BuiltinCommHookType.ALLREDUCE)
    register.assert_called_once_with(distributed.group.WORLD, hook)
    assert model._get_ddp_logging_data()["comm_hook"] == "BuiltinCommHookType.ALLREDUCE"


def test_a_tensor_is_pickled_as_a_function_of_a_storage():
    rebuild, empty, rest = compat.rebuilder_of(torch.int16)
    storage = torch.arange(6, dtype=torch.int16).__reduce_ex__(2)[1][0]
    assert rebuild(storage, 0, (2, 3), (1, 2), *rest).tolist() == [[0, 2, 4], [1, 3, 5]]
    assert compat.parts_of_storage(empty)[:2] == (torch.ShortStorage, 2)
    assert compat.parts_of_storage(storage)[2].nbytes() == 12


@on(TWO)
@torch_distributed()
def test_fully_shard_holds_gradients_back_until_a_pass_that_reduces():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Linear(2, 2, bias=False)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    params = [model.weight]
    for reduces in True, False:
        assert not compat.gradients_held_by_fsdp(params)
        model.set_requires_gradient_sync(reduces)
        model(torch.full((2,), float(hvd.rank()))).sum().backward()
    assert compat.gradients_held_by_fsdp(params)[params[0]].tolist() == [[hvd.rank()] * 2] * 2
    model.set_gradient_divide_factor(5)
    assert compat.gradients_held_by_fsdp(params)[params[0]] is None
    compat.drop_gradients_held_by_fsdp(params)
    assert not compat.gradients_held_by_fsdp(params)
