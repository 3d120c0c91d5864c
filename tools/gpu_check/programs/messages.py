"""Send and receive round a ring of GPUs, between collectives, while the streams are busy."""

import torch

import roundel.torch as hvd
from gpu_check.programs.device import on_gpu, stall

with on_gpu():
    before, after = (hvd.rank() - 1) % hvd.size(), (hvd.rank() + 1) % hvd.size()
    for step, count in enumerate([1, 1 << 20, 1000, 1]):
        sent, received = torch.zeros(2, count, device=hvd.device())
        stall(3 * (1 + hvd.rank()))
        sending = hvd.send_async(sent.add_(hvd.rank() + step), after)
        total = hvd.allreduce(torch.ones(1, device=hvd.device()), op=hvd.Sum)
        assert hvd.recv(received) == before
        hvd.synchronize(sending)
        assert (received == before + step).all()
        assert total == hvd.size()
