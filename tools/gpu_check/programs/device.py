"""PyTorch's side of the GPU: the real one, or in a rehearsal the simulation."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

import roundel.torch as hvd
from gpu_check.programs.job import IS_REHEARSAL, check_path

if IS_REHEARSAL:
    from support import simulated_torch


@contextlib.contextmanager
def on_gpu(is_simulated: bool = True) -> Iterator[None]:
    """Join the job, and end with `check_path(is_simulated)`."""
    with simulated_torch.on_gpu() if IS_REHEARSAL and is_simulated else contextlib.nullcontext():
        hvd.init()
        yield
        check_path(is_simulated)


def new_stream() -> Any:
    """A context in which a new stream is the current one."""
    return simulated_torch.Stream() if IS_REHEARSAL else torch.cuda.stream(torch.cuda.Stream())


def stall(milliseconds: int) -> None:
    """Keep the current stream busy for about that long, while the host goes on."""
    if IS_REHEARSAL:
        simulated_torch.gpu.delay(simulated_torch.current_stream().cuda_stream, milliseconds)
    else:
        torch.cuda._sleep(2_000_000 * milliseconds)  # in cycles, at 2 GHz


def synchronize() -> None:
    simulated_torch.gpu.synchronize_device() if IS_REHEARSAL else torch.cuda.synchronize()
