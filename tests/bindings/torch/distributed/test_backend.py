"""The back end of torch.distributed, with Gloo or one process as the oracle."""

import contextlib
import itertools
import re
import shlex
import sys

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from support import launch
from support.dispatch import pass_to_back_end
from support.ranks import ONE, THREE, TWO_HOSTS, on
from support.training import (
    Alone,
    assert_same_on_all_ranks,
    batch,
    loss_of,
    make_model,
    raises,
    run_steps,
    sgd,
    tokens,
    torch_distributed,
)


def calls_in(group):
    """What this rank gets from each collective that Gloo has too."""
    ranks = dist.get_process_group_ranks(group)
    size, root, results = len(ranks), ranks[-1], []
    is_root = hvd.rank() == root

    def own(*shape):
        return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape) * (1 + hvd.rank())

    def call(function, output, *arguments, **options):
        function(output, *arguments, group=group, async_op=True, **options).wait()
        results.append(output)

    # Both hide their writes from autograd, which would otherwise raise.
    saved = own(1).requires_grad_().relu()
    call(dist.all_reduce, saved.detach())
    call(dist.broadcast, saved.detach(), root)
    saved.backward()

    for op in "SUM", "PRODUCT", "MIN", "MAX":
        call(dist.all_reduce, own(2, 3), getattr(dist.ReduceOp, op))
    for op, dtype in itertools.product(("BAND", "BOR", "BXOR"), (torch.int8, torch.int64)):
        call(dist.all_reduce, (own(40) - 20).to(dtype), getattr(dist.ReduceOp, op))
    call(dist.broadcast, own(3), root)
    call(dist.all_gather, [own(2, 2) for _ in ranks], own(2, 2))
    call(dist.scatter, own(2), [*own(size, 2)] if is_root else None, root)
    splits = [1 + (rank + hvd.rank()) % 2 for rank in ranks]
    call(dist.all_to_all_single, own(sum(splits), 2), own(sum(splits), 2), splits, splits)
    call(dist.all_to_all_single, own(2 * size), own(2 * size))
    gathered, total, objects = [*own(size, 2)] if is_root else None, own(2), [None] * size
    dist.gather(own(2), gathered, root, group=group)
    dist.reduce(total, root, group=group)
    dist.all_gather_object(objects, hvd.rank(), group=group)
    dist.barrier(group)
    return results, gathered, total if is_root else None, objects


@on(ONE, THREE, TWO_HOSTS)
@torch_distributed()
def test_collectives_match_gloos_in_the_world_and_in_groups():
    assert (dist.get_rank(), dist.get_world_size()) == (hvd.rank(), hvd.size())
    everyone = list(range(hvd.size()))
    for ranks in None, everyone, everyone[::2], everyone[-2:]:
        ours = dist.group.WORLD if ranks is None else dist.new_group(ranks)
        gloos = dist.new_group(ranks, backend="gloo")
        if hvd.rank() in (ranks or everyone):
            assert dist.get_backend(ours) == "roundel"
            torch.testing.assert_close(calls_in(ours), calls_in(gloos), rtol=0, atol=0)


@on(THREE)
@torch_distributed()
def test_the_collectives_that_gloo_may_lack():
    rank, rows = hvd.rank(), torch.arange(6.0).view(3, 2)
    gathered, share, listed = torch.empty(3, 2), torch.empty(2), [*torch.empty(3, 2)]
    dist.all_gather_into_tensor(gathered, rows[rank])
    assert gathered.tolist() == rows.tolist()
    dist.reduce_scatter_tensor(share, rows * rank, dist.ReduceOp.AVG)
    assert share.tolist() == rows[rank].tolist()
    dist.reduce_scatter(share, [*rows])
    assert share.tolist() == (3 * rows[rank]).tolist()
    dist.all_to_all(listed, [*(rows + 10 * rank)])
    assert [one.tolist() for one in listed] == [(rows[rank] + 10 * r).tolist() for r in range(3)]
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] + 1).wait() == 4
    dist.all_gather_into_tensor(gathered, -rows[rank], async_op=True)
    dist.barrier()
    assert gathered.tolist() == (-rows).tolist()

    world, bare = dist.group.WORLD, torch.tensor(1.0 + rank)
    world.allreduce(bare, op=dist.ReduceOp.MAX).wait()
    world.allgather(listed, rows[rank]).wait()
    world.broadcast(share, 1).wait()
    assert (bare, listed[1].tolist(), share.tolist()) == (3, [2, 3], [6, 9])

    shape = [(6,), (2, 3), (3, 2)][rank]
    blocks = [torch.empty(shape[::-1]).t() for _ in range(3)]  # each rank's in a layout of its own
    dist.all_gather(blocks, (rows + rank).view(shape))
    assert [one.flatten().tolist() for one in blocks] == [[*range(r, r + 6)] for r in range(3)]
    if hasattr(blocking := dist.AllreduceOptions(), "asyncOp"):
        blocking.asyncOp = False
        work = world.allreduce([torch.ones(1)], blocking)
        assert work.result()[0] == work.get_future().wait()[0] == 3


@on(THREE, TWO_HOSTS)
@torch_distributed()
def test_results_arrive_in_the_callers_tensors_with_no_operation_of_pytorchs():
    class Writes(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            if function.namespace == "c10d":
                return pass_to_back_end(self, function, args, kwargs)
            assert function.is_view, function
            return function(*args, **(kwargs or {}))

    rank, size = hvd.rank(), hvd.size()
    rows = torch.arange(2.0 * size).view(size, 2)
    in_place, swapped, summed = rows * (rows // 2 == rank), rows + 100 * rank, rows.clone()
    transposed, listed = torch.empty(2, size).t(), [torch.empty(r) for r in range(size)]
    ragged, share = torch.full((rank,), 1.0 * rank), torch.empty(2)
    with Writes():
        works = [
            dist.all_gather_into_tensor(in_place, in_place[rank], async_op=True),  # as FSDP does
            dist.all_gather_into_tensor(transposed, rows[rank], async_op=True),
            dist.all_gather(listed, ragged, async_op=True),
            dist.all_to_all_single(swapped, swapped, async_op=True),
            dist.reduce_scatter_tensor(summed[0], summed, async_op=True),
            dist.reduce_scatter(share, [*rows], async_op=True),
        ]
        assert all(work.wait() for work in works)
    assert in_place.tolist() == transposed.tolist() == rows.tolist()
    assert [one.tolist() for one in listed] == [[r] * r for r in range(size)]
    assert swapped.tolist() == [(rows[rank] + 100 * r).tolist() for r in range(size)]
    assert summed[0].tolist() == share.tolist() == (size * rows[rank]).tolist()
    assert all(work.is_completed() for work in works)


@on(THREE)
@torch_distributed()
def test_an_output_that_does_not_fit_on_one_rank_fails_on_all():
    odd, ones, output = int(hvd.rank() == 1), torch.ones(6), torch.zeros(7)
    with raises(r"on rank 1 the input is float32\[2\], so the output must have 6 elements"):
        dist.all_gather_into_tensor(output[: 6 - odd], ones[:2])
    with raises(r"must have 2 elements, but it is float32\[3\]"):
        dist.reduce_scatter_tensor(output[:3], ones)
    with raises(r"on rank 1 the input is float32\[3\], but the output is float32\[2\]"):
        dist.all_gather([*output[:6].view(3, 2)], ones[: 2 + odd])
    with raises(r"on rank 1 the input is float32\[6\], but the output is int32\[2\]"):
        dist.reduce_scatter_tensor(output[:2].int() if odd else output[:2], ones)
    with raises("rank 2 sends 2 element.* to rank 1, whose output is for 3"):
        dist.all_to_all_single(output[: 6 + odd], ones, [2, 2, 2 + odd], [2, 2, 2])
    with raises("the form of the call"):
        dist.all_to_all_single(output[:6], ones, *[[2, 2, 2]] * 2 * odd)
    with raises("tensors 1 and 2 of the outputs share memory"):
        dist.all_gather([output[:2]] * 3, ones[:2])
    with raises("on rank 0 tensors 1 and 2 of the outputs share memory"):
        dist.gather(ones[:2], None if hvd.rank() else [output[:2]] * 3)
    with raises("the output of tensor 1 overlaps the input of tensor 2"):
        outputs, inputs = [output[:3], output[3:6]], [ones[:1], output[:1]]
        dist.group.WORLD.allgather_into_tensor_coalesced(outputs, inputs).wait()
    assert not output.any()


@on(THREE)
@torch_distributed()
def test_mistakes_and_missing_calls_are_named():
    with raises("ranks disagree on the tensor"):
        dist.all_reduce(torch.ones(1 + hvd.rank()))
    group = dist.new_group([1, 2])
    if hvd.rank() != 0:
        # Old releases do not tell a group that it has been destroyed, so its number stays taken.
        # The default group has a number too, unless it is the first of this job.
        number = "[12]" if hasattr(dist.ProcessGroup, "shutdown") else r"\d+"
        with raises(rf"in process group {number} \(first rank 1\) failed"):
            dist.all_reduce(torch.ones(hvd.rank()), group=group)
    with pytest.raises(ValueError, match=r"average of a sparse torch\.int64 tensor is in floats"):
        dist.all_reduce(torch.tensor([1]).to_sparse(), dist.ReduceOp.AVG)
    with pytest.raises(ValueError, match="bitwise XOR needs an integer"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BXOR)


@on(THREE, TWO_HOSTS)
@torch_distributed()
def test_ddp_matches_one_process():
    def waits_at_once(_state, bucket):
        future = default_hooks.allreduce_hook(None, bucket)
        future.wait()
        return future

    expected = make_model()
    run_steps(Alone(), expected, sgd(expected))
    for options, hook in (
        ({}, None),
        ({"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True}, None),
        ({"find_unused_parameters": True}, None),
        ({"static_graph": True}, None),
        ({"bucket_cap_mb": 1e-4}, waits_at_once),
    ):
        model = DistributedDataParallel(make_model(hvd.rank()), **options)
        optimizer = sgd(model)
        if hook:
            model.register_comm_hook(None, hook)
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, hvd.rank(), step).backward()
            optimizer.step()
        torch.testing.assert_close(model.module.state_dict(), expected.state_dict())
        assert_same_on_all_ranks(model.parameters())


@on(THREE)
@torch_distributed()
def test_ddp_joins_and_compiles_as_on_gloo():
    def weights(group, compiles=False, divides=True, **options):
        model = DistributedDataParallel(make_model(), process_group=group, **options)
        optimizer = sgd(model)
        forward = torch.compile(model, backend="eager") if compiles else model
        with model.join(divide_by_initial_world_size=divides, enable=not compiles):
            for step in range(2 + (not compiles) * hvd.rank()):
                optimizer.zero_grad()
                loss_of(forward, hvd.rank(), step).backward()
                optimizer.step()
        return model.state_dict()

    gloos = dist.new_group(backend="gloo")
    for options in {}, {"divides": False}, {"find_unused_parameters": True}:
        torch.testing.assert_close(weights(None, **options), weights(gloos, **options))
    torch.testing.assert_close(weights(None, True), weights(gloos, True))


@on(THREE)
@torch_distributed()
def test_calls_on_the_same_tensor_run_in_order():
    for _ in range(3):  # after the first time they are ready together
        whole, part = torch.full([6], 1.0 + hvd.rank()), torch.zeros(2)
        works = [
            dist.reduce_scatter_tensor(part, whole, async_op=True),
            dist.all_gather_into_tensor(whole, part, async_op=True),
            dist.all_reduce(whole[:4], async_op=True),
        ]
        dist.all_reduce(whole[2:])
        assert all(work.wait() for work in works)
        assert whole.tolist() == [18, 18, 54, 54, 18, 18]


@on(THREE)
@torch_distributed()
def test_ddp_may_finish_in_a_nested_backward_pass():
    class Checkpointed(nn.Sequential):
        def forward(self, inputs):
            return self[1](checkpoint(self[0], inputs.requires_grad_(), use_reentrant=True))

    expected, whole = make_model(), make_model()
    Alone().loss(lambda rank: loss_of(expected, rank, 0)).backward()
    model = DistributedDataParallel(Checkpointed(whole[:4], whole[4]), bucket_cap_mb=1e-5)
    for _ in range(3):  # DDP has several buckets from the second on
        model.zero_grad()
        loss_of(model, hvd.rank(), 0).backward()
        torch.testing.assert_close(whole[0].weight.grad, expected[0].weight.grad)


def test_a_group_that_one_member_makes_alone_is_a_deadlock_with_a_name():
    program = (
        "import roundel.torch, torch.distributed as d;"
        "d.init_process_group('roundel', 'roundel://');"
        "d.barrier() if d.get_rank() else d.new_group([0, 1])"
    )
    finished = launch.run(launch.python_on(2, "-c", program), {"ROUNDEL_DEADLOCK_SECONDS": "1"})
    assert finished.returncode != 0
    assert re.search(r"rank 0 +a new group of ranks 0.1 .* rank 1", finished.stdout), (
        finished.stdout
    )


@on(THREE)
@torch_distributed()
def test_ddp_in_a_group_with_sparse_gradients_and_accumulation():
    group = dist.new_group([0, 2])
    if hvd.rank() == 1:
        return
    table, expected = (
        nn.Embedding.from_pretrained(torch.ones(20, 2), False, sparse=True) for _ in "ab"
    )
    model = DistributedDataParallel(table, process_group=group)
    for step, context in enumerate([model.no_sync, contextlib.nullcontext]):
        with context():
            model(tokens(hvd.rank(), step)).sum().backward()
        sum(expected(tokens(rank, step)).sum() / 2 for rank in (0, 2)).backward()
    assert table.weight.grad.is_sparse
    torch.testing.assert_close(table.weight.grad.to_dense(), expected.weight.grad.to_dense())


@on(THREE)
@torch_distributed()
def test_fully_shard_matches_one_process():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    expected = make_model()
    optimizer = sgd(expected)
    for step in range(3):
        optimizer.zero_grad()
        expected(torch.cat([batch(rank, step) for rank in range(3)])).square().mean().backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        optimizer.step()
    for shape in (3,), (1, 3), (3, 1):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        model = make_model()
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh)
        optimizer = sgd(model)
        for step in range(3):
            optimizer.zero_grad()
            model(batch(hvd.rank(), step)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        weights = {name: value.full_tensor() for name, value in model.state_dict().items()}
        torch.testing.assert_close(weights, dict(expected.state_dict()))


@on(ONE)
def test_a_lone_process_that_claims_a_world_of_three_is_shown_the_command():
    with pytest.raises(ValueError, match="no launcher started this one") as caught:
        dist.init_process_group("roundel", "roundel://", world_size=3, rank=0)
    assert str(caught.value).endswith(f"roundel run -np 3 {shlex.join(sys.orig_argv)}")
    assert not dist.is_initialized()


def test_it_needs_no_argument_under_roundel_run():
    program = (
        "import torch, roundel.torch, torch.distributed as d; d.init_process_group('roundel');"
        "x = torch.ones(1); d.all_reduce(x); print(d.get_rank(), x.item())"
    )
    output = launch.succeed([launch.ROUNDEL, "run", "-np", 2, sys.executable, "-c", program])
    assert launch.by_rank(output) == [["0 2.0"], ["1 2.0"]]
