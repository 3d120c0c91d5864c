"""The last rank is killed while the others' NCCL kernels wait for it. They must get free and raise.

Each rank is the child of a process that outlives it. The launcher would otherwise end the job at
the death, and nobody would know whether the others were stuck.
"""

import os
import signal
import subprocess
import sys
import time

from gpu_check.programs.job import IS_REHEARSAL, SCRATCH, check_path

RANK, VICTIM = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1


def be_rank() -> None:
    import torch

    import roundel.torch as hvd
    from gpu_check.programs.device import on_gpu, stall, synchronize

    with on_gpu():
        ones = torch.ones(1 << 10, device=hvd.device())
        assert hvd.allreduce(ones, op=hvd.Sum)[0] == hvd.size()
        check_path()
        if RANK == VICTIM:
            stall(20_000)
        hvd.allreduce_(ones, op=hvd.Sum, name="doomed")  # it returns once it has been queued
        assert IS_REHEARSAL or not torch.cuda.current_stream().query(), (
            "nothing waits for the victim"
        )
        try:
            hvd.barrier()
            if RANK == VICTIM:
                os.kill(os.getpid(), signal.SIGKILL)
            synchronize()
            hvd.allreduce_(ones)
        except hvd.CollectiveError as error:
            synchronize()
            print(f"survived: {error}", flush=True)
            os._exit(0)


def watch_rank() -> None:
    status = subprocess.call([sys.executable, "-m", __spec__.name, "child"])
    if status != (-signal.SIGKILL if RANK == VICTIM else 0):
        sys.exit(f"rank {RANK} ended with {status}")
    (SCRATCH / f"ended-{RANK}").touch()
    while len(list(SCRATCH.glob("ended-*"))) <= VICTIM:
        time.sleep(0.05)


be_rank() if "child" in sys.argv else watch_rank()
