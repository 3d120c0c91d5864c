"""PyTorch's own back end, as the peer to compare with."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import distributed

import roundel.torch as hvd
from gpu_check.programs.job import SCRATCH


@contextlib.contextmanager
def pytorchs_group() -> Iterator[str]:
    """Make it the default group, and give its name. NCCL there needs a GPU for each rank."""
    backend = "nccl" if hvd.size() <= torch.cuda.device_count() else "gloo"
    warnings.filterwarnings("ignore", "torch.distributed has an NCCL")  # see timing.seconds_for()
    meeting_place = f"file://{SCRATCH}/store"
    distributed.init_process_group(backend, meeting_place, rank=hvd.rank(), world_size=hvd.size())
    yield backend
    distributed.destroy_process_group()
