"""What roundel.torch adds to the collectives that numpy/test_collectives.py covers."""

import copy

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from support.ranks import ONE, THREE, on
from support.training import adasum, assert_same_on_all_ranks

JOBS = ONE, THREE
NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
DTYPES = [getattr(torch, name) for name in NAMES.split()]


def block(rank, *shape):
    return torch.randint(5, shape, generator=torch.Generator().manual_seed(rank)).float()


def total(*shape):
    return sum(block(rank, *shape) for rank in range(hvd.size()))


def check(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@on(*JOBS)
def test_every_collective_on_every_dtype():
    rank, size = hvd.rank(), hvd.size()
    for dtype in DTYPES:
        blocks = [block(other, size, 9).to(dtype) for other in range(size)]
        summed = total(size, 9).to(dtype)
        check(hvd.allreduce(blocks[rank], op=hvd.Sum), summed)
        check(hvd.reducescatter(blocks[rank], op=hvd.Sum), summed[rank : rank + 1])
        check(hvd.broadcast(blocks[rank], size - 1), blocks[-1])
        check(hvd.allgather(blocks[rank][:rank]), torch.cat([b[:r] for r, b in enumerate(blocks)]))
        rows, counts = hvd.alltoall(blocks[rank], torch.ones(size, dtype=torch.int32))
        check(rows, torch.stack([one[rank] for one in blocks]))
        check(counts, torch.ones(size, dtype=torch.int32))


@on(*JOBS)
def test_unusual_shapes_and_layouts():
    rank = hvd.rank()
    for shape in (), (0,), (3, 0, 2):
        check(hvd.allreduce(block(rank, *shape), op=hvd.Sum), total(*shape))
    check(hvd.allreduce(block(rank, 3).expand(2, 3), op=hvd.Sum), total(3).expand(2, 3))
    check(hvd.allreduce_(block(rank, 6, 4)[::2].t(), op=hvd.Sum), total(6, 4)[::2].t())

    for ranks_with_channels_last in range(hvd.size()), [1]:
        image = block(rank, 2, 3, 4, 5)
        if rank in ranks_with_channels_last:
            image = image.to(memory_format=torch.channels_last)
        result = hvd.allreduce(image, op=hvd.Sum)
        assert result.stride() == image.stride()
        check(result, total(2, 3, 4, 5))
        check(hvd.allgather(image)[:2], block(0, 2, 3, 4, 5))
        check(hvd.broadcast_(image, 0), block(0, 2, 3, 4, 5))


@on(*JOBS)
def test_lazy_conjugates_and_parameters():
    size = hvd.size()
    number = torch.tensor([1 + 2j])
    check(hvd.allreduce(number.conj(), op=hvd.Sum), torch.tensor([1 - 2j]) * size)
    check(hvd.allreduce(number.conj().imag, op=hvd.Sum), torch.tensor([-2.0 * size]))
    weight = nn.Parameter(torch.ones(2))
    assert hvd.allreduce_(weight, op=hvd.Sum) is weight
    assert weight.tolist() == [size, size]
    assert hvd.allreduce(torch.tensor(40000.0).half()) == 40000


@on(THREE)
def test_memory_in_flight_outlives_its_tensor():
    tensor = torch.ones(1 << 20)
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(tensor, name="moved", op=hvd.Sum)
        tensor.data = torch.zeros(1)
    hvd.barrier()
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(tensor, name="moved", op=hvd.Sum)
    check(hvd.synchronize(handle), torch.full((1 << 20,), 3.0))


@on(ONE)
def test_tensors_that_cannot_be_sent():
    with pytest.raises(TypeError, match=r"expected a torch\.Tensor, but got float"):
        hvd.allreduce(1.0)
    with pytest.raises(ValueError, match="to_dense"):
        hvd.allreduce(torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match="resolve_conj"):
        hvd.allreduce_(torch.tensor([1j]).conj())
    with pytest.raises(ValueError, match="meta"):
        hvd.allreduce(torch.ones(2, device="meta"))
    with pytest.raises(ValueError, match="float8"):
        hvd.allreduce(torch.ones(2).to(torch.float8_e5m2))
    with pytest.raises(ValueError, match=r"pass model\.state_dict\(\)"):
        hvd.broadcast_parameters(nn.Sequential(), 0)


@on(*JOBS)
def test_grouped_allgather_and_reducescatter():
    rank, size = hvd.rank(), hvd.size()
    group = [block(rank, 4, 2), block(rank, 5).long()]
    gathered = tuple(
        torch.cat([block(other, *one.shape) for other in range(size)]).to(one.dtype)
        for one in group
    )
    shares = [total(*one.shape).to(one.dtype).tensor_split(size)[rank] for one in group]
    for name in None, "named":
        check(hvd.grouped_allgather(group, name), gathered)
        check(hvd.grouped_reducescatter(group, name, op=hvd.Sum), shares)
        check(hvd.synchronize(hvd.grouped_allgather_async(iter(group), name)), gathered)
        check(hvd.synchronize(hvd.grouped_reducescatter_async(group, name, hvd.Sum)), shares)
    assert hvd.grouped_allgather([]) == ()
    if size > 1:
        with pytest.raises(hvd.HorovodInternalError, match="'named_1of2' failed: ranks disagree"):
            hvd.grouped_allgather([block(0, 1, 1 + rank), block(0, 1 << 20)], "named")
        check(hvd.grouped_allgather(group, "named"), gathered)


@on(*JOBS)
def test_adasum_of_any_number_of_ranks():
    def vectors(dtype, *shape):
        return [(block(other, *shape) - 1.25).to(dtype) for other in range(hvd.size())]

    groups = [vectors(dtype, 7, 9) for dtype in DTYPES if dtype.is_floating_point]
    groups += [vectors(torch.float32, *shape) for shape in ((), (0,), (2,), (100_000,))]
    groups.append(
        [one.t() * (other != 1) for other, one in enumerate(vectors(torch.float32, 3, 4))]
    )
    results = hvd.grouped_allreduce([group[hvd.rank()] for group in groups], op=hvd.Adasum)
    torch.testing.assert_close(results, list(map(adasum, groups)))
    assert_same_on_all_ranks(result for result in results if result.numel())

    one_hot = torch.eye(hvd.size())[hvd.rank()]
    scaled = hvd.allreduce(one_hot, op=hvd.Adasum, prescale_factor=2, postscale_factor=3)
    check(scaled, torch.full([hvd.size()], 6.0))
    check(hvd.allreduce(block(0, 9), op=hvd.Adasum), block(0, 9))
    with pytest.raises(ValueError, match="floating-point tensors, and this one is int64"):
        hvd.allreduce(one_hot.long(), op=hvd.Adasum)
    with pytest.raises(ValueError, match="for allreduce only"):
        hvd.reducescatter(one_hot, op=hvd.Adasum)


@on(*JOBS)
def test_gradients_that_horovod_refuses():
    rank, size = hvd.rank(), hvd.size()
    weight = torch.full([size + 1], rank + 1.0, requires_grad=True)

    def gradient(output):
        return torch.autograd.grad(output.sum(), weight, create_graph=True)[0]

    check(gradient(hvd.allreduce(weight, op=hvd.Sum)), torch.full([size + 1], float(size)))
    check(gradient(hvd.allgather(weight).relu_()), torch.full([size + 1], float(size)))
    check(gradient(hvd.alltoall(weight, [1] * size)[0]), torch.tensor([1.0] * size + [0]))
    mixed = hvd.grouped_allreduce([torch.tensor(True), weight, weight * 2], op=hvd.Sum)
    check(gradient(mixed[2]), torch.full([size + 1], 2.0 * size))
    square = hvd.allreduce(weight, op=hvd.Sum) ** 2 / 2
    check(gradient(gradient(square)), torch.full([size + 1], float(size**2)))
    with pytest.raises(NotImplementedError, match="Average and Sum only"):
        gradient(hvd.reducescatter(weight, op=hvd.Max))
    with torch.no_grad():
        assert not hvd.broadcast(weight, 0).requires_grad


@on(*JOBS)
def test_compression_to_bfloat16_and_by_the_programs_own_class():
    class Halving:
        def compress(self, tensor):
            return tensor[::2], len(tensor)

        def decompress(self, tensor, length):
            return tensor.repeat_interleave(2)[:length]

    third = torch.full([hvd.size()], 1 / 3)
    check(hvd.allreduce(third, compression=hvd.Compression.bf16), third.bfloat16().float())
    check(hvd.reducescatter(third, None, hvd.Compression.bf16), third[:1].bfloat16().float())
    check(hvd.allreduce(torch.arange(3), compression=Halving()), torch.tensor([0, 0, 2]))
    assert hvd.allreduce(torch.tensor(40000.0), compression=hvd.Compression.fp16) == 40000


@on(*JOBS)
def test_sparse_allreduce():
    for sparse_dim, dtype in (1, torch.float32), (2, torch.int64):
        tensor = (block(hvd.rank(), 4, 3) * (hvd.rank() != 1)).to(dtype).to_sparse(sparse_dim)
        result = hvd.sparse_allreduce_async(tensor, None, hvd.Sum)()
        assert result.sparse_dim() == sparse_dim
        check(result.to_dense(), hvd.allreduce(tensor.to_dense(), op=hvd.Sum))
    average = hvd.sparse_allreduce_async(
        torch.tensor([1, 3 * hvd.rank()]).to_sparse(), None, hvd.Average
    )
    torch.testing.assert_close(average().to_dense(), torch.tensor([1, 1.5 * (hvd.size() - 1)]))
    with pytest.raises(ValueError, match="only op=Sum and op=Average"):
        hvd.sparse_allreduce_async(torch.ones(2).to_sparse(), None, hvd.Max)
    with pytest.raises(ValueError, match="expected a sparse COO tensor"):
        hvd.sparse_allreduce_async(torch.ones(2), "dense", hvd.Sum)
    if hvd.size() > 1:
        finish = hvd.sparse_allreduce_async(torch.ones(1 + hvd.rank()).to_sparse(), "x", hvd.Sum)
        with pytest.raises(hvd.HorovodInternalError, match="ranks disagree"):
            finish()


@on(THREE)
def test_objects_and_those_that_cannot_be_sent():
    rank, unpicklable = hvd.rank(), (number for number in range(3))
    assert hvd.broadcast_object((lambda: rank) if rank == 2 else None, 2)() == 2
    assert hvd.allgather_object([None] * rank) == [[], [None], [None, None]]
    kind, message = (
        (TypeError, "generator") if rank == 1 else (RuntimeError, "rank 1 cannot pickle")
    )
    for call in hvd.allgather_object, lambda obj: hvd.broadcast_object(obj, 1):
        with pytest.raises(kind, match=message):
            call(unpicklable if rank == 1 else 0)
    with pytest.raises(hvd.HorovodInternalError, match=r"sent one are \[0, 1, 2\]"):
        hvd.broadcast_object(0, rank)
    with pytest.raises(ValueError, match="root_rank is 3"):
        hvd.broadcast_object(0, 3)


def make_model(seed, outputs=2):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, outputs)
    )
    model[2].weight = model[0].weight
    for _ in range(seed):
        model(torch.randn(3, 4))
    return model


@on(*JOBS)
def test_broadcast_parameters_takes_every_usual_form():
    root = hvd.size() - 1
    model = make_model(hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), root_rank=root)
    check(model.state_dict(), make_model(root).state_dict())
    for form in nn.Module.named_parameters, nn.Module.parameters:
        model = make_model(hvd.rank())
        hvd.broadcast_parameters(form(model), root)
        check(list(model.parameters()), list(make_model(root).parameters()))


@on(THREE)
def test_broadcast_parameters_names_the_tensor_that_differs():
    model = make_model(hvd.rank(), outputs=5 if hvd.rank() == 2 else 2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 2 sent '3.bias' float32\[5\]"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    check(model.state_dict(), before)


def trained(make_optimizer, steps):
    model = make_model(0)
    optimizer = make_optimizer(model.parameters())
    inputs = torch.randn(5, 4)

    def closure():
        optimizer.zero_grad()
        loss = model(inputs).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


@on(*JOBS)
def test_optimizer_state_comes_from_the_root_whoever_has_any():
    root = hvd.size() - 1
    for kind, options in (torch.optim.Adam, {"betas": (0.5, 0.6)}), (torch.optim.LBFGS, {}):
        for root_steps, other_steps in (2, 0), (0, 2), (0, 0):

            def on_root(params, kind=kind, options=options):
                return kind(params, lr=0.125, **options)

            expected = trained(on_root, root_steps)[1].state_dict()
            arguments = (on_root, root_steps) if hvd.rank() == root else (kind, other_steps)
            model, optimizer = trained(*arguments)
            weights, group = copy.deepcopy(model.state_dict()), optimizer.param_groups[0]
            hvd.broadcast_optimizer_state(optimizer, root)
            check(optimizer.state_dict()["state"], expected["state"])
            assert optimizer.state_dict()["param_groups"] == expected["param_groups"]
            assert optimizer.param_groups[0] is group
            check(model.state_dict(), weights)


@on(THREE)
def test_optimizer_state_that_cannot_be_sent_fails_everywhere():
    optimizer = torch.optim.SGD(make_model(0, outputs=2 + hvd.rank()).parameters(), lr=1)
    with pytest.raises(hvd.HorovodInternalError, match=r"parameter 5, shape \[3, 4\]"):
        hvd.broadcast_optimizer_state(optimizer, 0)
    optimizer = torch.optim.SGD(make_model(0).parameters(), lr=1)
    optimizer.param_groups[0]["source"] = (number for number in range(3))
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 cannot pickle.*generator"):
        hvd.broadcast_optimizer_state(optimizer, 0)


@on(THREE)
def test_device_is_where_a_new_tensor_can_be_sent_from():
    assert hvd.device().type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert hvd.allreduce(torch.ones(1, device=hvd.device()), op=hvd.Sum).item() == 3


@on(THREE)
def test_the_reductions_of_torch_distributed_are_not_taken_for_ours():
    total, tensor = torch.distributed.ReduceOp.SUM, torch.ones(3)
    for call in hvd.allreduce, hvd.allreduce_, hvd.reducescatter:
        with pytest.raises(TypeError, match=r"op must be hvd\.Average, .* but is .*SUM"):
            call(tensor, op=total)
    with pytest.raises(ValueError, match="only op=Sum and op=Average"):
        hvd.sparse_allreduce_async(tensor.to_sparse(), None, total)
    with pytest.raises(ValueError, match=r"op is .*SUM.*, but must be hvd\.Average"):
        hvd.DistributedOptimizer(torch.optim.SGD([tensor.requires_grad_()], 1), op=total)
