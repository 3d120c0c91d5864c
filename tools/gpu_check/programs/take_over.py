"""A script that asks PyTorch for NCCL, under --take-over nccl: DDP, and a batch of messages."""

import copy
import os

import torch
from torch import distributed, nn

from gpu_check.programs.job import IS_REHEARSAL, check_path

device = torch.device("cpu")
if not IS_REHEARSAL:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
distributed.init_process_group("gloo" if IS_REHEARSAL else "nccl")
rank, size = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(0)
alone, inputs = nn.Linear(8, 8).double().to(device), torch.randn(size, 8).double().to(device)
model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
model(inputs[rank]).square().mean().backward()
alone(inputs).square().mean().backward()
torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)

received = torch.empty_like(inputs[0])
calls = [
    distributed.P2POp(distributed.isend, inputs[rank], (rank + 1) % size),
    distributed.P2POp(distributed.irecv, received, (rank - 1) % size),
]
for work in distributed.batch_isend_irecv(calls):
    work.wait()
assert torch.equal(received, inputs[rank - 1])
check_path(is_simulated=False)
distributed.destroy_process_group()
