"""Send and receive, futures, timeouts and split groups in the back end of torch.distributed."""

import itertools
import time
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import roundel.torch as hvd
from roundel._compat.torch import HAS_PYTHON_BACKENDS, backend_name_of
from support.ranks import THREE, TWO_HOSTS, on
from support.training import loss_of, make_model, raises, sgd, torch_distributed


def messages_in(group):
    """What this rank gets from each kind of send and receive."""
    ranks = dist.get_process_group_ranks(group)
    at, results = ranks.index(hvd.rank()), []
    before, after = ranks[at - 1], ranks[(at + 1) % len(ranks)]
    for length, dtype in itertools.product((1, 300_000), (torch.bfloat16, torch.int64)):
        sent = [(torch.arange(length) % 100 + hvd.rank() + tag).to(dtype) for tag in range(2)]
        received = [torch.empty_like(one) for one in sent]
        calls = [dist.P2POp(dist.isend, sent[tag], after, group, tag) for tag in (0, 1)]
        calls += [dist.P2POp(dist.irecv, received[tag], before, group, tag) for tag in (1, 0)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        results.append(received)
    if at == 0:
        for _ in ranks[1:]:
            tensor = torch.zeros(1)
            assert dist.recv(tensor, group=group, tag=5) == tensor.item()
    else:
        dist.send(torch.tensor([1.0 * hvd.rank()]), ranks[0], group, tag=5)
    if at == 0 and hasattr(dist, "send_object_list"):
        dist.send_object_list([{"from": hvd.rank()}], after, group)
    if at == 1 and hasattr(dist, "recv_object_list"):
        results.append([None])
        dist.recv_object_list(results[-1], before, group)
    group.monitored_barrier(timedelta(seconds=60))
    return results


@on(THREE, TWO_HOSTS)
@torch_distributed()
def test_messages_match_gloos_in_the_world_and_in_a_group():
    for ranks in [0, 1, 2], [1, 2]:
        ours = dist.group.WORLD if len(ranks) == 3 else dist.new_group(ranks)
        gloos = dist.new_group(ranks, backend="gloo")
        if hvd.rank() in ranks:
            torch.testing.assert_close(messages_in(ours), messages_in(gloos), rtol=0, atol=0)


@on(THREE, TWO_HOSTS)
@torch_distributed()
def test_a_future_does_not_wait_for_a_late_rank():
    """Rank 2 makes its call only once the others have their futures."""
    total, word = torch.ones(2), torch.zeros(1)
    if hvd.rank() == 2:
        dist.recv(word, 0)
        dist.recv(word, 1)
    future = dist.all_reduce(total, async_op=True).get_future()
    doubled = future.then(lambda done: 2 * done.value()[0])
    if hvd.rank() != 2:
        assert not future.done()
        dist.send(word, 2)
    assert doubled.wait().tolist() == [6, 6]

    uneven = dist.all_reduce(torch.ones(1 + hvd.rank()), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="ranks disagree on the tensor"):
        uneven.wait()
    for _ in range(20):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        future = work.get_future()
        assert work.wait()
        assert future.done()


@on(THREE)
@torch_distributed()
def test_a_callback_that_waits_holds_up_no_other_groups_future():
    """On rank 0 the first group's callback waits for a collective that the second's lets come."""
    first, second, word = dist.new_group(), dist.new_group(), torch.zeros(1)
    futures = []
    if hvd.rank() == 0:
        for group, call in (first, dist.recv), (second, dist.send):
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            futures.append(work.get_future().then(lambda _, call=call: call(word, 1)))
    dist.barrier()  # a callback of a future that had ended would have run at once
    if hvd.rank() != 0:
        dist.all_reduce(torch.ones(1), group=first)
        time.sleep(0.1)
        dist.all_reduce(torch.ones(1), group=second)
    if hvd.rank() == 1:
        dist.recv(word, 0)
        dist.send(word + 1, 0)
    torch.futures.wait_all(futures)
    assert word == (hvd.rank() == 0)
    dist.barrier()


@on(THREE)
@torch_distributed()
def test_a_group_that_is_destroyed_first_ends_its_calls():
    if not hasattr(dist.ProcessGroup, "shutdown"):
        return
    group, total = dist.new_group(), torch.ones(1)
    time.sleep(0.3 * (hvd.rank() == 1))
    dist.all_reduce(total, group=group, async_op=hvd.rank() == 0)
    dist.destroy_process_group(group)
    assert total == 3


@on(THREE, TWO_HOSTS)
@torch_distributed()
def test_tensors_need_only_have_as_many_elements():
    def own():
        values = torch.arange(6.0) + hvd.rank()
        return [values, values.view(2, 3), values.view(3, 2).t().contiguous().t()][hvd.rank()]

    for _ in range(3):  # the later ones are known
        total, copy, scalar = own(), own(), torch.tensor(0.5) if hvd.rank() else torch.zeros(1)
        dist.all_reduce(total)
        dist.broadcast(copy, 2)
        dist.broadcast(scalar, 1)
        assert total.flatten().tolist() == [*range(3, 21, 3)]
        assert (copy.flatten().tolist(), scalar) == ([*range(2, 8)], 0.5)
    with pytest.raises(ValueError, match="the list has 2 tensors"):
        dist.group.WORLD.allreduce([total, copy])


@on(THREE)
@torch_distributed()
def test_8_bit_floats_are_moved_and_not_added():
    own = torch.full([2], 1.0 + hvd.rank()).to(torch.float8_e4m3fn)
    received, gathered = torch.empty_like(own), own.new_empty(6)
    sending = dist.isend(own, (hvd.rank() + 1) % 3)
    dist.recv(received, (hvd.rank() - 1) % 3)
    sending.wait()
    dist.all_gather_into_tensor(gathered, own)
    assert received.float()[0] == 1 + (hvd.rank() - 1) % 3
    assert gathered.float().tolist() == [1, 1, 2, 2, 3, 3]
    with pytest.raises((ValueError, RuntimeError), match="float8"):
        dist.all_reduce(own)


@on(THREE)
@torch_distributed()
def test_the_built_in_hooks_match_gloos():
    def weights(group, hook):
        model = DistributedDataParallel(make_model(), process_group=group, bucket_cap_mb=1e-4)
        if hook == "PowerSGD":
            state = powerSGD_hook.PowerSGDState(group, 1, 2, min_compression_rate=0)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        else:
            model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        optimizer = sgd(model)
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, hvd.rank(), step).backward()
            optimizer.step()
        return model.state_dict()

    gloos = dist.new_group(backend="gloo")
    for hook in "ALLREDUCE", "FP16_COMPRESS":
        torch.testing.assert_close(weights(None, hook), weights(gloos, hook), atol=1e-3, rtol=0)
    # Gloo may run this one's callbacks in an order of its own on each rank, so it is no oracle.
    low_rank = weights(None, "PowerSGD")
    assert all(map(torch.equal, low_rank.values(), hvd.broadcast_object(low_rank).values()))


@on(THREE)
@torch_distributed()
def test_a_timeout_raises_and_leaves_the_call_in_flight():
    dist.barrier()
    group, total = dist.new_group(timeout=timedelta(seconds=0.5)), torch.ones(1)
    if hvd.rank() != 0:
        work = dist.all_reduce(total, group=group, async_op=True)
        with pytest.raises(dist.DistBackendError, match=r"matching call within 0\.5 s"):
            work.wait()
        with pytest.raises(dist.DistBackendError, match=r"within 0\.01 s"):
            work.wait(timedelta(seconds=0.01))
    dist.barrier()
    if hvd.rank() == 0:
        work = dist.all_reduce(total, group=group, async_op=True)
    work.wait(timedelta(seconds=60))
    assert total == 3


@on(THREE)
@torch_distributed()
def test_a_monitored_barrier_names_who_is_missing():
    group = dist.new_group()
    dist.barrier()
    if hvd.rank() != 1:
        with raises("Rank 1 failed to pass monitoredBarrier in 700 ms"):
            group.monitored_barrier(timedelta(seconds=0.7))
    else:
        time.sleep(0.7)
    dist.barrier()
    if hvd.rank() == 1:
        with raises("Rank 1 failed to pass"):
            group.monitored_barrier(timedelta(seconds=60))
    group.monitored_barrier(timedelta(seconds=60))


@on(THREE)
@torch_distributed()
def test_groups_are_split_and_have_a_back_end_for_each_device():
    if not HAS_PYTHON_BACKENDS:
        return
    part, total = dist.split_group(split_ranks=[[0, 2], [1]]), torch.tensor([1.0 + hvd.rank()])
    dist.all_reduce(total, group=part)
    assert total == (2 if hvd.rank() == 1 else 4)
    for cpu, cuda in ("gloo", "roundel"), ("roundel", "gloo"):
        group, total = dist.new_group(backend=f"cpu:{cpu},cuda:{cuda}"), torch.ones(1)
        dist.all_reduce(total, group=group)
        names = [backend_name_of(group, torch.device(one)) for one in ("cpu", "cuda")]
        assert (total, names) == (3, [cpu, cuda])
