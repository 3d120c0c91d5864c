"""The limits that containers put on shared memory."""

import sys
from pathlib import Path

import pytest

from support import launch

SCENARIOS = Path(__file__).with_name("scenarios.py")
OWN_PROCESSES = "unshare", "--pid", "--fork", "--mount-proc"


@pytest.mark.parametrize(
    ("starter", "wrapper", "path"),
    [
        ("--no-mpi", (), "shared memory"),
        ("--no-mpi", OWN_PROCESSES, "Unix sockets"),
        ("--mpi", OWN_PROCESSES, "MPI"),
    ],
    ids=["one container", "one for each rank", "one for each rank, with MPI"],
)
def test_a_gigabyte_is_summed_with_dockers_64_megabytes(hosts, starter, wrapper, path):
    launch.succeed(hosts.on("host0", "mount", "-o", "remount,size=64m", "/dev/shm"))
    job = "run", starter, "-np", 2, "--log-level", "info", *wrapper, sys.executable
    # Open MPI's own shared memory crashes where ranks cannot see each other's processes.
    variables = hosts.environment(OMPI_MCA_btl="self,tcp" if wrapper else None)
    command = hosts.on("host0", launch.ROUNDEL, *job, SCENARIOS, "sums_a_gigabyte")
    output = launch.succeed(command, variables)
    assert output.count("] right: True\n") == output.count(f"(size 2) uses {path}\n") == 2
    assert ("warning: shared memory is not available" in output) == bool(wrapper)
