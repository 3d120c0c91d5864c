"""Times an allreduce of 4 bytes from Python, against PyTorch's own group."""

import torch
from torch import distributed

import roundel.torch as hvd
from gpu_check.programs.device import on_gpu
from gpu_check.programs.job import IS_REHEARSAL, result
from gpu_check.programs.peer import pytorchs_group
from gpu_check.programs.timing import medians

with on_gpu(), pytorchs_group() as peer:
    zero = torch.zeros(1, device=hvd.device())
    calls = lambda: hvd.allreduce_(zero, op=hvd.Sum), lambda: distributed.all_reduce(zero)
    ours, theirs = medians(calls, 300)
    for call in calls:
        zero.fill_(1)
        call()
        assert zero.item() == hvd.size()
    if not IS_REHEARSAL:
        result(
            f"4 bytes: Roundel {ours * 1e6:.1f} us, {peer} {theirs * 1e6:.1f} us, "
            f"ratio {ours / theirs:.2f}"
        )
