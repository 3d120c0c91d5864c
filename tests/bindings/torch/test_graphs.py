"""CUDA graphs on the simulated GPU, with one process's eager training as the oracle."""

import contextlib

import pytest
import torch
from torch import distributed as dist

import roundel.torch as hvd
from roundel import _session
from roundel.torch import _graphs
from support.ranks import Job, on
from support.simulated_torch import CUDAGraph, capturing, gpu, on_gpu
from support.training import (
    Alone,
    assert_same_on_all_ranks,
    batch,
    loss_of,
    make_model,
    raises,
    torch_distributed,
)

NCCL = Job(
    3,
    "ROUNDEL_BUCKET_SIZE=200 ROUNDEL_GPU_BUFFER_SIZE=1K",
    simulates_gpus=True,
    name="graphs",
)
STEPS = 6


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


class Training:
    """A model whose batch lies at one address, as a graph needs."""

    def __init__(self, **options):
        self.model, self.options = make_model(), options
        self.optimizer = hvd.DistributedOptimizer(sgd(self.model), **options)
        self.inputs = batch(hvd.rank(), 0)

    def backward(self):
        (self.model(self.inputs) - self.inputs.sum(1, keepdim=True)).square().mean().backward()

    def step(self):
        self.optimizer.zero_grad()
        self.backward()
        self.optimizer.step()

    def batches(self, first):
        for step in range(first, STEPS):
            self.inputs.copy_(batch(hvd.rank(), step))
            yield step

    def check(self):
        expected, world = make_model(), Alone()
        optimizer = world.wrap(sgd(expected), **self.options)
        for step in range(STEPS):
            optimizer.zero_grad()
            world.loss(lambda rank, step=step: loss_of(expected, rank, step)).backward()
            optimizer.step()
        torch.testing.assert_close(self.model.state_dict(), expected.state_dict())
        assert_same_on_all_ranks(self.model.parameters())


@contextlib.contextmanager
def graph_of(work):
    graph = CUDAGraph()
    with capturing(graph):
        work()
    yield graph
    graph.reset()


def test_pytorchs_own_graphs_are_followed():
    for name in "capture_begin", "capture_end", "replay":
        assert getattr(torch.cuda.CUDAGraph, name).__code__.co_filename == _graphs.__file__


@on(NCCL)
@on_gpu()
def test_a_whole_step_replays_between_eager_ones():
    for options in {}, {"op": hvd.Sum}, {"shard": True}:
        training = Training(**options)
        training.step()
        with graph_of(training.step) as graph:
            for step in training.batches(1):
                training.step() if step == 3 else graph.replay()
        training.check()


@on(NCCL)
@on_gpu()
def test_an_eager_step_after_a_replayed_pass_reduces_only_what_the_pass_has_not():
    for reduces in True, False:
        training = Training()
        training.step()
        training.optimizer.zero_grad()
        within = contextlib.nullcontext() if reduces else training.optimizer.no_sync()
        with within:
            graph = CUDAGraph()
            with capturing(graph):
                training.backward()
        for _ in training.batches(1):
            graph.replay()
            calls = gpu.nccl_calls()
            training.optimizer.step()
            assert (gpu.nccl_calls() == calls) == reduces
        graph.reset()
        training.check()


@on(NCCL)
@on_gpu()
def test_one_graph_may_accumulate_and_another_reduce_and_step():
    training = Training()
    training.step()
    training.optimizer.zero_grad()
    with (
        training.optimizer.no_sync(),
        graph_of(training.backward) as backward,
        graph_of(training.optimizer.step) as step,
    ):
        for _ in training.batches(1):
            backward.replay()
            step.replay()
        training.check()
        backward.replay()
        with pytest.raises(RuntimeError, match="not yet reduced"), capturing(CUDAGraph()):
            training.model[0].bias.grad.mul_(hvd.rank()), training.optimizer.step()


@on(NCCL)
@on_gpu()
def test_a_loop_of_replays_counts_as_training():
    training = Training()
    training.step()
    before = _session.current.reductions
    with graph_of(training.step) as graph:
        in_a_step = _session.current.reductions - before
        graph.replay()
    assert _session.current.reductions - before == 2 * in_a_step > 0


@on(NCCL)
@on_gpu()
def test_replays_still_compare_the_weights():
    training = Training()
    training.step()
    with graph_of(training.step) as graph:
        training.model[0].bias.data += hvd.rank()
        with raises("the ranks' weights have drifted apart: after step 2"):
            graph.replay()


@on(NCCL)
@on_gpu()
def test_what_a_replay_cannot_do_raises():
    hvd.allreduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="run the step once"), graph_of(Training().step):
        pass
    with pytest.raises(ValueError, match="size of its result"), capturing(CUDAGraph()):
        hvd.allgather(torch.ones(1))

    summed = Training(op=hvd.Sum)
    summed.step()
    for within in contextlib.nullcontext, summed.optimizer.no_sync:
        summed.optimizer.zero_grad()
        with (
            within(),
            graph_of(summed.backward) as graph,
            pytest.raises(RuntimeError, match="Capture step"),
        ):
            graph.replay()

    tensor = torch.ones(1)
    with pytest.raises(RuntimeError, match="unjoined work"), capturing(unjoined := CUDAGraph()):
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
    hvd.synchronize(handle)
    unjoined.reset()
    with graph_of(lambda: hvd.allreduce_(tensor, op=hvd.Sum)) as graph:
        if hvd.rank() != 1:
            with raises(r"rank 1 has called join\(\), and a CUDA graph needs every rank"):
                graph.replay()
        hvd.join()
        graph.replay()
        assert tensor.item() == hvd.size()


@on(NCCL)
@on_gpu()
@torch_distributed()
def test_the_collectives_of_torch_distributed_replay():
    size, own = hvd.size(), torch.zeros(2)
    gathered, share = torch.zeros(2 * size), torch.zeros(2)

    def collectives():
        dist.all_gather_into_tensor(gathered, own)
        dist.all_reduce(gathered, async_op=True).wait()
        dist.reduce_scatter_tensor(share, gathered.mul_(2), dist.ReduceOp.AVG)

    collectives()
    with graph_of(collectives) as graph:
        for replay in range(2):
            own.fill_(replay + hvd.rank())
            graph.replay()
            assert share.tolist() == [2 * size * (replay + hvd.rank())] * 2
        dist.barrier()
