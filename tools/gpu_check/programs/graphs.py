"""A training step in a CUDA graph has the weights of an eager one. What does it save?

With the argument `compiled`, torch.compile(mode="reduce-overhead") makes the graphs.
"""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor, distributed, nn

import roundel.torch as hvd
from gpu_check.programs.device import on_gpu
from gpu_check.programs.job import IS_REHEARSAL, result
from gpu_check.programs.timing import Step, medians

WIDTH, LAYERS = (8, 2) if IS_REHEARSAL else (512, 12)
WARM_UP, STEPS = 3, 5


def trainer(wrap: Callable[[nn.Module], Callable[[Tensor], Tensor]]) -> tuple[nn.Module, Step]:
    torch.manual_seed(0)
    layers = (one for _ in range(LAYERS) for one in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    model = nn.Sequential(*layers).to(hvd.device(), torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    hvd.DistributedOptimizer(optimizer, model.named_parameters(), root_rank=0)
    torch.manual_seed(1 + hvd.rank())
    inputs, forward = torch.randn(32, WIDTH).to(hvd.device(), torch.float64), wrap(model)

    def step() -> None:
        optimizer.zero_grad()
        (forward(inputs) - inputs).square().mean().backward()
        # Alone, DistributedOptimizer hooks nothing.
        if hvd.size() == 1:
            hvd.grouped_allreduce_([one.grad for one in model.parameters() if one.grad is not None])
        optimizer.step()

    return model, step


def captured(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def check_compiled_collective() -> None:
    """On Roundel's back end of torch.distributed, where the call becomes part of the graph."""

    @torch.compile(mode="reduce-overhead")
    def total(value: Tensor) -> Tensor:
        doubled = 2 * value
        distributed.all_reduce(doubled)
        return doubled + 1

    distributed.init_process_group("roundel", "roundel://")
    for number in range(STEPS):
        value = torch.full([1], float(number), device=hvd.device())
        assert total(value).item() == 2 * number * hvd.size() + 1
    distributed.destroy_process_group()


def main(is_compiled: bool) -> None:
    compile_model = functools.partial(torch.compile, mode="reduce-overhead")
    expected, eager = trainer(lambda model: model)
    model, step = trainer(compile_model) if is_compiled else trainer(lambda model: model)
    for _ in range(WARM_UP):
        eager()
        step()
    replay = step if is_compiled else captured(step)
    for _ in range(STEPS):
        eager()
        replay()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    replayed, plain = medians([replay, eager], 50)
    if not IS_REHEARSAL:
        result(
            f"a step takes {replayed * 1e3:.2f} ms, which is {replayed / plain:.2f}x an eager one"
        )
    if is_compiled:
        check_compiled_collective()


IS_COMPILED = sys.argv[1:] == ["compiled"]
with on_gpu(is_simulated=not IS_COMPILED):
    main(IS_COMPILED)
