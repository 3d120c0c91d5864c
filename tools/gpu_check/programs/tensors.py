"""Roundel with PyTorch's own CUDA tensors, streams, allocator and autograd threads."""

import copy

import torch
from torch import nn

import roundel.torch as hvd
from gpu_check.programs.device import new_stream, on_gpu, stall, synchronize
from gpu_check.programs.job import IS_REHEARSAL, result

hvd.init()
RANK, SIZE, DEVICE = hvd.rank(), hvd.size(), hvd.device()
TOTAL = SIZE * (SIZE + 1) // 2


def late(value: float, count: int) -> torch.Tensor:
    """It holds the value only after some milliseconds, by which time the host has moved on."""
    tensor = torch.zeros(count, device=DEVICE)
    stall(3 * (1 + RANK))
    return tensor.add_(value)


def check_dtypes() -> None:
    ranks = torch.arange(SIZE, device=DEVICE)
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.complex64):
        own = torch.full((SIZE, 3), RANK + 1, dtype=dtype, device=DEVICE)
        assert (hvd.allreduce(own.t()[::2], op=hvd.Sum) == TOTAL).all()
        assert (hvd.reducescatter(own, op=hvd.Sum) == TOTAL).all()
        assert (hvd.alltoall(own)[:, 0] == ranks + 1).all()
        assert (hvd.broadcast(own, SIZE - 1) == SIZE).all()
    flags = hvd.allgather(ranks[: RANK + 1] == RANK)
    assert flags.tolist() == [at == rank for rank in range(SIZE) for at in range(rank + 1)]


def check_streams_and_the_allocator() -> None:
    """Inputs are freed at once, and their memory is written to, while they are still unread."""
    results, reused = [], 0
    for step in range(1, 30):
        count = 1 << (step % 22)
        first = new_stream()
        with first:
            source = late(step * (RANK + 1), count)
            results.append((hvd.allreduce(source, op=hvd.Sum), step * TOTAL))
            address = source.data_ptr()
            del source
            reused += torch.full((count,), -1.0, device=DEVICE).data_ptr() == address
            handle = hvd.allgather_async(late(step, count))
        with new_stream():
            results.append((hvd.synchronize(handle), step))
        with first:  # where the allocator would hand out the input's memory again
            torch.full((count,), -1.0, device=DEVICE)
    synchronize()
    assert all((tensor == expected).all() for tensor, expected in results)
    if not IS_REHEARSAL:  # which has no caching allocator
        assert reused > 0, "the allocator reused no input's memory, so this has shown nothing"
        result(f"the allocator reused an input's memory at once in {reused} steps")


def check_a_model_that_is_partly_on_the_cpu() -> None:
    def loss_of(model: nn.ModuleList, rank: int) -> torch.Tensor:
        features: torch.Tensor = model[1](model[0](torch.tensor([rank, 0])).to(DEVICE))
        return features.square().mean()

    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(SIZE, 8), nn.Linear(8, 8).to(DEVICE)]).double()
    alone = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters())
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), root_rank=0)
    synchronize()
    with new_stream():
        torch.autograd.backward(loss_of(model, RANK))
        torch.autograd.backward([loss_of(alone, rank) / SIZE for rank in range(SIZE)])
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad)
        optimizer.step()
        hvd.broadcast_optimizer_state(optimizer, root_rank=SIZE - 1)
    assert all(state["exp_avg"].device == param.device for param, state in optimizer.state.items())


with on_gpu():
    check_dtypes()
    check_streams_and_the_allocator()
    check_a_model_that_is_partly_on_the_cpu()
