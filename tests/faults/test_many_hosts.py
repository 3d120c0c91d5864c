"""Jobs on enough namespace hosts for a tree of several levels, both even and uneven."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from support import launch
from support.network import network

pytestmark = [pytest.mark.full, pytest.mark.alone]

SCENARIOS = Path(__file__).with_name("scenarios.py")
CONFORMANCE = launch.ROOT / "build/cpp/tests/conformance_processes"


@pytest.fixture(params=[8, 13])
def cluster(request, tmp_path):
    with network(tmp_path, request.param) as made:
        yield made


def start(cluster, *command, slots=(1,), **variables):
    shares = (f"{name}:{slots[index % len(slots)]}" for index, name in enumerate(cluster.names))
    run = launch.ROUNDEL, "run", "-H", ",".join(shares), *command
    return launch.start(cluster.on("host0", *run), cluster.environment(**variables))


def start_looping(cluster):
    loop = sys.executable, SCENARIOS, "loops", cluster.folder / "stop"
    launcher = start(cluster, *loop, ROUNDEL_UNRESPONSIVE_SECONDS=5)
    for _ in cluster.names:
        while not launcher.stdout.readline().endswith("ready\n"):
            assert launcher.poll() is None
    return launcher


@pytest.mark.parametrize("slots", [(1,), (2, 1, 3)], ids=["one rank each", "uneven"])
def test_the_conformance_suite_passes(cluster, slots):
    case = "--no-skip", "--no-colors", "--test-case=conformance between hosts"
    finished = launch.finish(start(cluster, CONFORMANCE, *case, slots=slots))
    assert finished.returncode == 0, finished.stdout
    ranks = sum(slots[index % len(slots)] for index in range(len(cluster.names)))
    assert len(re.findall(r"test cases: +1 \| +1 passed", finished.stdout)) == ranks


def test_a_rank_that_is_killed_is_named(cluster):
    launcher = start_looping(cluster)
    for process in launch.family_of(launcher.pid):
        variables, command = (
            Path(f"/proc/{process}/{name}").read_bytes().split(b"\0")
            for name in ("environ", "cmdline")
        )
        if b"OMPI_COMM_WORLD_RANK=5" in variables and b"loops" in command:
            os.kill(process, signal.SIGKILL)
    finished = launch.finish(launcher)
    assert finished.returncode == 128 + signal.SIGKILL
    assert "roundel: rank 5 on host5 was ended by SIGKILL" in finished.stdout, finished.stdout


def test_a_lost_host_is_named_on_every_other_rank(cluster):
    launcher = start_looping(cluster)
    with cluster.cut_off("host5"):
        finished = launch.finish(launcher)
    assert finished.returncode == 1
    others = len(cluster.names) - 1
    assert finished.stdout.count("failed: rank 5 is not responding") == others, finished.stdout
    assert finished.stdout.endswith("roundel: rank 5 on host5 was not responding\n")


def test_a_cut_link_is_found_by_its_two_ends(cluster):
    launcher = start_looping(cluster)
    with cluster.cut_between("host4", "host5"):  # they are neighbours in both trees
        finished = launch.finish(launcher)
    assert finished.returncode == 1
    found = "rank 4 is not responding: rank 5 has|rank 5 is not responding: rank 4 has"
    assert re.search(found, finished.stdout), finished.stdout
