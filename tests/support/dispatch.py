"""Lets a TorchDispatchMode see the operations inside a call of torch.distributed."""

import torch


def pass_to_back_end(mode, function, args, kwargs):
    """Runs a call of torch.distributed, so that the mode sees the operations of its back end."""
    with mode:
        cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        return function.redispatch(cpu, *args, **(kwargs or {}))
