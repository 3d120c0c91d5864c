"""roundel.torch with tensors on the simulated GPU."""

import contextlib
import os
import re
import sys
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils._python_dispatch import TorchDispatchMode

import roundel.numpy
import roundel.torch as hvd
from roundel import _core
from roundel._compat.torch import queue_callback
from roundel._compiled import Call
from support import launch
from support.ranks import Job, on
from support.simulated_torch import InStreamOrder, Stream, current_stream, gpu, on_gpu, with_cuda
from support.simulated_xla import call_on_gpu
from support.training import (
    Alone,
    assert_same_on_all_ranks,
    compare,
    loss_of,
    make_model,
    shared_folder,
    torch_distributed,
)

SMALL = "ROUNDEL_BUCKET_SIZE=200 ROUNDEL_GPU_BUFFER_SIZE=1K"
NCCL = Job(3, f"{SMALL} ROUNDEL_NCCL_RING=1", simulates_gpus=True, name="nccl")
OLD_TORCH = Job(2, f"{SMALL} SIMULATED_EXPORT=capsule", simulates_gpus=True, name="old_torch")
ONE_GPU = Job(2, f"{SMALL} CUDA_VISIBLE_DEVICES=MIG-0f3c", simulates_gpus=True, name="one_gpu")
ALL = NCCL, OLD_TORCH, ONE_GPU


def own(count=300):
    return torch.full((count,), hvd.rank() + 1.0)


def total(count=300):
    return torch.full((count,), hvd.size() * (hvd.size() + 1) / 2)


def backward_on_another_thread(loss):
    """As autograd does for a GPU."""

    def run():
        gpu.set_device(ordinal)
        with InStreamOrder():
            loss.backward()

    ordinal = gpu.current_device()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


@on(*ALL)
def test_init_makes_the_gpu_of_the_local_rank_current():
    expected = int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]) if gpu.device_count() > 1 else 0
    assert gpu.contexts() == b""
    with with_cuda():
        hvd.init()
        assert hvd.device() == torch.device("cuda", expected)
    assert gpu.current_device() == expected


@on(*ALL)
@on_gpu()
def test_every_collective_gives_the_right_result():
    rank, size = hvd.rank(), hvd.size()
    ranks = torch.arange(size)
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.complex64):
        assert torch.equal(hvd.allreduce(own().to(dtype), op=hvd.Sum), total().to(dtype))
    grid = torch.arange(12.0).view(3, 4)
    averages = hvd.grouped_allreduce_([(grid * rank).t(), (grid * rank)[:, ::2]])
    torch.testing.assert_close(averages, (grid.t() * (size - 1) / 2, grid[:, ::2] * (size - 1) / 2))
    assert torch.equal(hvd.broadcast(own(), 1), torch.full((300,), 2.0))
    assert torch.equal(hvd.allgather(torch.full((rank,), rank)), ranks.repeat_interleave(ranks))
    assert hvd.allgather(torch.empty(0, 2)).shape == (0, 2)
    rows, counts = hvd.synchronize(hvd.alltoall_async(10 * ranks + rank))
    assert torch.equal(rows, 10 * rank + ranks)
    assert counts.tolist() == [1] * size
    assert torch.equal(hvd.reducescatter(own(size + 1), op=hvd.Sum), total(2 if rank == 0 else 1))
    assert (gpu.nccl_calls() > 0) == (gpu.device_count() > 1)


@on(*ALL)
@on_gpu()
def test_work_follows_the_current_stream_and_the_waiting_stream_follows_it():
    tensor, values = torch.zeros(300), own()
    producer, consumer = Stream(), Stream()
    with producer:
        producer.write_late(tensor, values)
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
    with consumer:
        assert torch.equal(hvd.synchronize(handle), total())


@on(NCCL, OLD_TORCH)
@on_gpu()
def test_no_call_waits_for_the_device():
    tensor = own()
    with current_stream().held():
        summed = hvd.allreduce(tensor, op=hvd.Sum)
        gathered = hvd.allgather(hvd.broadcast_(summed, 0))
    assert torch.equal(gathered, total(300 * hvd.size()))


@on(NCCL)
@on_gpu()
def test_tensors_live_until_the_device_is_done_with_them():
    tensor = torch.from_numpy(np.ones(300, np.float32))
    memory = weakref.ref(tensor.untyped_storage())
    with current_stream().held():
        handle = hvd.allreduce_async_(tensor)
        with Stream():  # not the one on which an allocator would reuse the tensor
            hvd.synchronize(handle)
        del tensor
        hvd.barrier()
        assert memory() is not None
    gpu.synchronize_device()
    hvd.barrier()
    assert memory() is None


@on(NCCL)
@on_gpu()
def test_tensors_are_let_go_as_soon_as_their_own_stream_waits():
    block = np.ones(300, np.float32)  # stays mapped, as an allocator's cache does
    tensor = torch.from_numpy(block)
    memory = weakref.ref(tensor.untyped_storage())
    with current_stream().held():
        hvd.allreduce_(tensor)
        del tensor
        assert memory() is None
    gpu.synchronize_device()


@on(NCCL)
@on_gpu()
def test_the_ring_setting_reaches_nccl():
    hvd.allreduce(own()).sum()
    assert gpu.nccl_algorithm() == b"Ring"


@on(*ALL)
@on_gpu()
def test_training_matches_one_process():
    def train(world, shard):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        world.wrap(optimizer, model.named_parameters(), shard=shard)
        for step in range(4):
            optimizer.zero_grad()
            loss = world.loss(lambda rank, step=step: loss_of(model, rank, step))
            backward_on_another_thread(loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return model

    compare(lambda world: train(world, shard=False))
    compare(lambda world: train(world, shard=True))


@on(NCCL)
@on_gpu()
def test_only_steps_that_compare_the_weights_read_a_value_back_from_the_device():
    class ReadBacks(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.count += isinstance(result, bool | int | float)
            return result

    model = make_model()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    read_backs, to_list = [], torch.Tensor.tolist
    for step in range(1, 10):
        lists = mock.patch.object(torch.Tensor, "tolist", autospec=True, side_effect=to_list)
        with ReadBacks() as watch, lists as listed:
            optimizer.zero_grad()
            with optimizer.no_sync():
                loss_of(model, hvd.rank(), step).backward()
            loss_of(model, hvd.rank(), step).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        read_backs += [step] * (watch.count + listed.call_count)
    assert read_backs == [1, 1, 2, 4, 8]  # before the first step, and after each of these


@on(NCCL)
@on_gpu()
def test_compressed_gradients_travel_as_half_types_and_do_not_overflow():
    weight = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.fp16)
    (weight.sum() * (30001 + 10000 * hvd.rank())).backward()
    assert torch.allclose(weight.grad, torch.tensor(40001.0), rtol=2e-3)
    assert torch.equal(weight.grad, weight.grad.half().float())  # which 40001 is not

    # Two of these are lost one at a time, which shows that the additions are NCCL's, in bfloat16.
    terms = torch.where(torch.arange(3) == hvd.rank(), 256.0, 1.0)
    assert hvd.allreduce(terms.bfloat16(), op=hvd.Sum).eq(258).all()
    assert hvd.allreduce(terms, compression=hvd.Compression.bf16, op=hvd.Sum).eq(256).any()


@on(NCCL)
@on_gpu()
def test_uneven_batches():
    def train(world):
        model, counts = make_model(), (1, 3, 2)
        optimizer = world.wrap(torch.optim.Adam(model.parameters()))
        for step in world.batches(counts):
            optimizer.zero_grad()
            world.loss(lambda r, s=step: loss_of(model, r, s) if s < counts[r] else None).backward()
            optimizer.step()
        world.join()
        return model

    compare(train)


def check_gradient_made_late_on_another_stream(rest_is_on_gpu):
    early, late, last, rest = params = [torch.zeros(13, requires_grad=True) for _ in range(4)]
    last.is_cuda = rest.is_cuda = late.is_cuda = rest_is_on_gpu
    streams = [Stream(), Stream()]
    values = own(13)

    def finish_late(param):
        streams[0].__enter__()
        streams[0].write_late(param.grad, values)

    def join_streams():
        for stream in streams:
            current_stream().wait_stream(stream)

    # These hooks play autograd, which runs each node on its own stream, and joins them at the end.
    early.register_hook(lambda _: queue_callback(join_streams))
    early.register_post_accumulate_grad_hook(finish_late)
    with mock.patch("roundel._core.bucket_size", return_value=2 * values.nbytes):
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, lr=1), op=hvd.Sum)
        early.register_post_accumulate_grad_hook(lambda _: streams[1].__enter__())
        with current_stream():
            (rest * 1 + last * 1 + late * 1 + early * 1).sum().backward()
    gpu.synchronize_device()
    assert torch.equal(early.grad, total(13))
    optimizer.step()


@on(NCCL)
@on_gpu()
def test_a_bucket_waits_for_gradients_made_on_other_streams():
    check_gradient_made_late_on_another_stream(rest_is_on_gpu=True)


@on(NCCL)
@on_gpu()
def test_so_it_does_when_the_later_hooks_are_those_of_cpu_parameters():
    check_gradient_made_late_on_another_stream(rest_is_on_gpu=False)


@on(NCCL)
@on_gpu()
def test_a_gradient_that_is_replaced_by_a_copy_is_kept_for_the_copying_stream():
    first, second = (torch.zeros(100, requires_grad=True) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([first, second], lr=1))
    shared, recorded, stream = [], [], Stream()
    total_of_both = first[None] + second[None]  # whose backward gives two views of one gradient
    total_of_both.register_hook(lambda gradient: shared.append(gradient.data_ptr()))

    def record_stream(tensor, stream):
        recorded.append((tensor.data_ptr(), stream.cuda_stream))

    with mock.patch.object(torch.Tensor, "record_stream", record_stream), stream:
        total_of_both.mul(own(100)).sum().backward()
        optimizer.step()
    current_stream().wait_stream(stream)
    assert set(recorded) == {(*shared, stream.cuda_stream)}
    assert torch.equal(first.grad, total(100) / hvd.size())


@on(NCCL)
@on_gpu()
def test_optimizer_state_lands_on_the_receivers_device():
    model = make_model(seed=hvd.rank())
    optimizer = torch.optim.Adam(model.parameters())
    if hvd.rank() == 1:
        loss_of(model, 1, 0).backward()
        optimizer.step()
        optimizer.state[model[0].bias]["sparse"] = torch.tensor([0.0, 2, 0, 4]).to_sparse()
    with mock.patch("roundel.torch._structures.device", return_value=torch.device("cpu")) as device:
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    assert device.called == (hvd.rank() != 1)
    assert_same_on_all_ranks(state["exp_avg"] for state in optimizer.state.values())
    assert len(optimizer.state) == 6
    assert optimizer.state[model[0].bias]["sparse"].to_dense().tolist() == [0, 2, 0, 4]


@on(*ALL)
@on_gpu()
def test_an_objective_sums_a_value_on_the_host_and_a_gradient_on_the_gpu():
    objective = roundel.Objective(lambda x, scale: (scale * x.sum(), scale * x), [1, 2, 3, 4])
    value, gradient = objective(torch.ones(300))
    assert value == 3000
    assert torch.equal(gradient, torch.full([300], 10.0))


@on(NCCL, ONE_GPU)
@on_gpu()
@torch_distributed()
def test_torch_distributed_orders_its_results_for_every_stream_that_waits():
    tensor, values, gathered = torch.zeros(300), own(), torch.zeros(hvd.size(), 300)
    with Stream():
        current_stream().write_late(tensor, values)
        gather = torch.distributed.all_gather_into_tensor(gathered, tensor, async_op=True)
        reduction = torch.distributed.all_reduce(values, async_op=True)
    for _ in range(2):
        with Stream():
            assert gather.wait()
            assert torch.equal(gathered[:, -1], torch.arange(hvd.size()) + 1.0)
            assert torch.equal(*reduction.result(), total())


@on(NCCL, ONE_GPU)
@on_gpu()
@torch_distributed()
def test_a_message_follows_the_senders_stream_and_precedes_the_receivers():
    before, after = (hvd.rank() - 1) % hvd.size(), (hvd.rank() + 1) % hvd.size()
    sent, received, values = torch.zeros(300), torch.zeros(300), own()
    with Stream():
        current_stream().write_late(sent, values)
        sending = torch.distributed.isend(sent, after)
    with Stream():
        torch.distributed.recv(received, before)
        assert received.eq(before + 1).all()
        sending.wait()
        gpu.synchronize(current_stream().cuda_stream)  # the late write reads `values`


@on(NCCL, ONE_GPU)
@on_gpu()
@torch_distributed()
def test_torch_distributed_runs_calls_on_the_same_tensor_in_order():
    dist, size = torch.distributed, hvd.size()
    for waits_elsewhere in False, True, False:
        whole, part = own(2 * size), torch.zeros(2)
        with current_stream().held() if gpu.device_count() > 1 else contextlib.nullcontext():
            works = [dist.all_reduce(whole, async_op=True)]
            if waits_elsewhere:
                with Stream():
                    works[0].wait()
            works.append(dist.reduce_scatter_tensor(part, whole, dist.ReduceOp.AVG, async_op=True))
            works.append(dist.all_gather_into_tensor(whole, part, async_op=True))
        for work in works:
            work.wait()
        assert torch.equal(whole, total(2 * size))


@on(NCCL)
@on_gpu()
@torch_distributed()
def test_half_types_cost_the_bytes_that_they_do_under_pytorchs_nccl_group():
    def bytes_sent(call, *tensors):
        before = gpu.sent_bytes()
        call(*tensors)
        return gpu.sent_bytes() - before

    whole, part = own(3 * 32).bfloat16(), own(32).bfloat16()
    ring = 2 * part.nbytes  # to the two other ranks
    assert bytes_sent(torch.distributed.reduce_scatter_tensor, part, whole) == ring
    assert bytes_sent(torch.distributed.all_reduce, whole) == 2 * ring
    assert bytes_sent(hvd.allreduce_, whole) == 2 * ring
    assert torch.equal(whole.float(), total(3 * 32))
    # Two of these are lost one at a time, which shows that the additions are NCCL's, in bfloat16.
    terms = torch.where(torch.arange(3) == hvd.rank(), 256.0, 1.0).bfloat16()
    torch.distributed.all_reduce(terms)
    assert terms.eq(256).any()


@on(NCCL)
@on_gpu()
@torch_distributed()
def test_ddps_backward_pass_goes_on_while_another_rank_is_late():
    def future(devices):  # the simulation's tensors have no device that a Future accepts
        return torch.futures.Future()

    expected = make_model()
    Alone().loss(lambda rank: loss_of(expected, rank, 0)).backward()
    for hook in None, default_hooks.allreduce_hook:
        model = make_model()
        with (
            mock.patch("roundel.torch._distributed.work.Future", future),
            shared_folder() as folder,
        ):
            wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
            if hook is not None:
                wrapped.register_comm_hook(None, hook)
            loss_of(wrapped, hvd.rank(), 1).backward()  # after which DDP has several buckets
            wrapped.zero_grad()
            loss, arrived = loss_of(wrapped, hvd.rank(), 0), folder / "at the first layer"
            if hvd.rank() == 0:
                model[0].weight.register_hook(lambda _, file=arrived: file.touch())
            deadline = time.monotonic() + 20
            while hvd.rank() != 0 and not arrived.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            has_gone_on = hvd.rank() == 0 or arrived.exists()
            loss.backward()
        assert has_gone_on
        torch.testing.assert_close(model[0].weight.grad, expected[0].weight.grad)


@on(NCCL)
@on_gpu()
def test_a_tensor_in_the_wrong_place_is_named():
    stray = own()
    stray.simulated_ordinal = 4
    with pytest.raises(ValueError, match=f"cuda:4, but this rank's GPU is cuda:{hvd.rank()}"):
        hvd.allreduce_(stray)
    on_host = np.ones(300, np.float32)
    with pytest.raises(hvd.CollectiveError, match=r"rank 0 sent float32\[300\] on the CPU; ranks"):
        roundel.numpy.allreduce(on_host) if hvd.rank() == 0 else hvd.allreduce(own())
    assert torch.equal(hvd.allreduce(own(), op=hvd.Sum), total())


@on(NCCL, ONE_GPU)
@on_gpu()
def test_it_warns_once_of_an_nccl_group_of_torchs_own():
    def warnings_with(backends):
        # No NCCL group can be made without a GPU, so a group that needs none is described as one.
        with (
            mock.patch("torch.distributed.get_backend_config", return_value=backends),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            for _ in range(2):
                hvd.allreduce(own()).sum()
        return [str(warning.message) for warning in caught]

    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    assert warnings_with("cpu:gloo,cuda:gloo") == []
    messages = warnings_with("cpu:gloo,cuda:nccl")
    assert len(messages) == (gpu.device_count() > 1)
    assert all("They can deadlock" in message for message in messages)
    torch.distributed.destroy_process_group()


@on(*ALL)
def test_no_other_gpu_was_touched():
    assert gpu.contexts() == str(gpu.current_device()).encode()


def run_simulated(tmp_path, ranks, source, **variables):
    prelude = (
        "import torch, roundel.torch as hvd\n"
        "from support.simulated_torch import gpu, on_gpu, with_cuda\n"
    )
    command = launch.python_on(ranks, "-c", prelude + source)
    return launch.run(command, {**launch.simulating_gpus(tmp_path), **variables})


def test_the_scripts_own_choice_of_gpu_stands(tmp_path):
    source = """
with with_cuda():
    gpu.set_device(3)
    hvd.init()
    assert hvd.device().index == 3 and gpu.contexts() == b"3"
    torch.cuda.set_device(torch.device("cuda", 1))
    assert hvd.device().index == 1
with on_gpu():
    assert hvd.allreduce(torch.ones(1)).item() == 1
with with_cuda():
    gpu.set_device(2)
    print("fixed at", hvd.device())
"""
    assert run_simulated(tmp_path, 1, source).stdout == "fixed at cuda:1\n"


def test_without_a_usable_gpu_cpu_jobs_run_and_device_says_why(tmp_path):
    source = """
with with_cuda():
    hvd.init()
    print(hvd.allreduce(torch.ones(1)).item())
    print(hvd.device())
"""
    assert run_simulated(tmp_path, 1, source, CUDA_VISIBLE_DEVICES="").stdout == "1.0\ncpu\n"
    output = run_simulated(tmp_path, 1, source, SIMULATED_DRIVER="12020").stdout
    assert "1.0" in output.splitlines()
    assert "CollectiveError: the NVIDIA driver is too old: it supports CUDA 12.2" in output


def test_an_error_of_nccls_ends_the_job_even_after_the_last_call(tmp_path):
    source = """
with on_gpu():
    hvd.allreduce(torch.ones(1)).item()
    gpu.cut_off()
    hvd.allreduce(torch.ones(1), name="last")
"""
    finished = run_simulated(tmp_path, 2, source)
    assert finished.returncode != 0
    assert "with allreduce 'last' under way, NCCL says: remote process exited" in finished.stdout


def test_nccls_algorithms_follow_determinism_on_any_rank_and_never_override_the_user(tmp_path):
    source = """
import ctypes, os
getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))

def algorithms(deterministic, **variables):
    os.environ.update(variables)
    with on_gpu():
        torch.use_deterministic_algorithms(deterministic and hvd.rank() == 1)
        hvd.allreduce(torch.ones(1)).item()
    hvd.shutdown()
    return gpu.nccl_algorithm(), getenv(b"NCCL_ALGO")

assert algorithms(True) == (b"^NVLS,NVLSTree", None)
assert algorithms(False) == (b"", None)
assert algorithms(True, ROUNDEL_NCCL_RING="1") == (b"Ring", None)
assert algorithms(True, ROUNDEL_NCCL_RING="0", SIMULATED_CONFIGURED_ALGO="PAT") == (b"PAT", b"PAT")
assert algorithms(True, ROUNDEL_NCCL_RING="1", NCCL_ALGO="Tree") == (b"Tree", b"Tree")
"""
    finished = run_simulated(tmp_path, 2, source)
    assert finished.returncode == 0, finished.stdout
    assert finished.stdout.count("ROUNDEL_NCCL_RING has no effect") == 1


def test_a_peer_that_is_lost_while_nccl_opens_its_communicator_hangs_nobody(tmp_path):
    # Rank 1's NCCL never reaches rank 0's, and then rank 1 stops.
    source = """
import os, signal, threading
if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    os.mkdir(elsewhere := os.environ["JOB_SCRATCH"] + "/elsewhere")
    os.environ["JOB_SCRATCH"] = elsewhere
with on_gpu():
    if hvd.rank() == 1:
        handle = hvd.allreduce_async(torch.ones(1))
        while not os.listdir(elsewhere):
            threading.Event().wait(0.01)
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        hvd.allreduce(torch.ones(1))
    finally:
        hvd.shutdown()
        print("shutdown() has returned", flush=True)
"""
    finished = run_simulated(tmp_path, 2, source, ROUNDEL_UNRESPONSIVE_SECONDS="1")
    assert finished.returncode != 0
    assert "shutdown() has returned" in finished.stdout
    assert re.search("CollectiveError: .*rank 1", finished.stdout), finished.stdout


def test_a_model_on_the_wrong_gpu_is_reported_once(tmp_path):
    source = """
with on_gpu():
    model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    hvd.DistributedOptimizer(optimizer, model.named_parameters())
    torch.Tensor.simulated_ordinal = 0
    model(torch.ones(9)).sum().backward()
"""
    output = run_simulated(tmp_path, 2, source, ROUNDEL_BUCKET_SIZE="100").stdout
    unquoted = re.sub("rank 1 has failed with .*", "", output)
    assert unquoted.count("'1.bias' is on cuda:0, but this rank's GPU is cuda:1") == 1, output
    assert "Exception ignored" not in output


def test_importing_and_cpu_work_load_no_cuda_library():
    work = "import roundel.numpy as r; r.init(); r.allreduce(1.0)"
    # The loader prints each library that it looks for, so this works on a host with no driver.
    searches = launch.succeed([sys.executable, "-c", work], {"LD_DEBUG": "libs"})
    assert "roundel/_core" in searches
    assert not re.search(r"library=lib(cuda|nccl)\.", searches)


@on(NCCL, ONE_GPU)
def test_xlas_custom_call_works_in_the_order_of_xlas_stream():
    stream, values = Stream(), own()
    source, summed, gathered = torch.zeros(300), torch.zeros(300), torch.zeros(300 * hvd.size())
    allreduce = Call.of("allreduce", "jax", hvd.global_process_set)
    stream.write_late(source, values)
    assert call_on_gpu(allreduce, [source], [summed], stream) is None
    assert call_on_gpu(allreduce, [source], [source], stream) is None
    assert call_on_gpu(allreduce.but(kind="allgather"), [summed], [gathered], stream) is None
    gpu.synchronize(stream.cuda_stream)
    assert torch.equal(source, total())
    assert torch.equal(gathered, total(len(gathered)))
    uneven = [source[: 1 + hvd.rank()]]
    assert "float32[2]" in call_on_gpu(allreduce, uneven, uneven, stream)
    if gpu.device_count() > 1:
        ordinal = _core.choose_gpu()
        gpu.set_device((ordinal + 1) % gpu.device_count())
        assert f"this rank's is GPU {ordinal}" in call_on_gpu(allreduce, uneven, uneven, stream)
        gpu.set_device(ordinal)
    assert gpu.violations() == b""
