"""A job on one host listens on loopback only."""

import re
import sys

import pytest

from support import launch, listening
from support.launch import ROUNDEL

WITH_TORCH = """
import torch, torch.distributed as dist, roundel.torch as hvd
from support.listening import report
dist.init_process_group("roundel")
total = torch.ones(1)
dist.all_reduce(total, group=dist.new_group(backend="gloo"))
report()
dist.barrier()
print(total.item())
dist.destroy_process_group()
"""


def test_so_do_mpirun_mpi_gloo_and_the_store():
    # Batch scripts often set this to the host's name, which is not loopback.
    variables = launch.unaided(MASTER_ADDR=launch.succeed(["hostname"]).strip())
    output = launch.succeed([ROUNDEL, "run", "-np", 2, sys.executable, "-c", WITH_TORCH], variables)
    assert launch.by_rank(output) == [["open: []", "2.0"]] * 2, output


def test_so_do_they_for_an_unmodified_torch_distributed_script():
    source = WITH_TORCH.replace(", roundel.torch as hvd", "").replace('"roundel"', '"gloo"')
    command = ROUNDEL, "run", "-np", 2, "--take-over", "none", sys.executable, "-c", source
    output = re.sub(".*PyTorch's gloo carries.*", "", launch.succeed(command))
    assert launch.by_rank(output) == [["open: []", "2.0"]] * 2, output


def test_so_do_they_with_a_sites_setting_and_when_told_of_loopback():
    command = ROUNDEL, "run", "-np", 2, "--network-interfaces", "lo", sys.executable
    output = launch.succeed([*command, "-c", listening.PROGRAM], {"OMPI_MCA_btl": "^openib"})
    assert launch.by_rank(output) == [["open: []"]] * 2, output


def test_so_do_the_ranks_of_a_plain_mpirun():
    assert launch.succeed(launch.python_on(2, "-c", listening.PROGRAM)) == "open: []\n" * 2


@pytest.mark.parametrize("theirs", [{}, {"NCCL_SOCKET_IFNAME": "ib0", "LD_PRELOAD": "libm.so.6"}])
def test_nccl_is_told_to_and_a_rank_keeps_the_users_variables(theirs):
    show = 'echo $NCCL_SOCKET_IFNAME "${LD_PRELOAD-unset}"'
    output = launch.succeed([ROUNDEL, "run", "-np", 1, "sh", "-c", show], theirs)
    assert output == ("[0] ib0 libm.so.6\n" if theirs else "[0] lo unset\n")
