import re
import sys

from support import launch

PROGRAM = """
import torch, roundel.torch as hvd
hvd.init()
checkpoint = hvd.Checkpoint("/dev/shm/small/run", keep=1, weights=torch.ones(100_000))
checkpoint.save()
checkpoint.weights = torch.zeros(1_000_000)
try:
    checkpoint.save()
finally:
    print(checkpoint.restore().name, checkpoint.weights.sum().item())
"""


def test_a_full_disk_raises_on_every_rank_and_spares_the_last_checkpoint(hosts):
    mount = "mkdir /dev/shm/small; mount -t tmpfs -o size=1m none /dev/shm/small"
    launch.succeed(hosts.on("host0", "sh", "-ec", mount))
    job = launch.ROUNDEL, "run", "-H", "host0:2,host1:1", sys.executable, "-c", PROGRAM
    finished = launch.run(hosts.on("host0", *job), hosts.environment())
    assert finished.returncode == 1
    assert finished.stdout.count("] checkpoint-000001.pt 100000.0\n") == 3, finished.stdout
    error = r"OSError: .* rank 0 on host0 cannot write \S+000002.pt: No space left on device"
    assert re.search(error, finished.stdout.splitlines()[-1])
    left = launch.succeed(hosts.on("host0", "ls", "-A", "/dev/shm/small/run")).split()
    assert set(left) - {".roundel-lock"} == {"checkpoint-000001.pt"}
