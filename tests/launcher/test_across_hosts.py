"""Jobs on several hosts, which are namespaces."""

import re

import pytest

from support import launch
from support.guarantees import assert_guarantees
from support.launch import ROUNDEL
from support.network import network

BOTH_PATHS = "shared memory within hosts and MPI between them"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with network(tmp_path_factory.mktemp("network"), 3) as made:
        yield made


def run_on_host0(hosts, *arguments, **variables):
    return launch.run(hosts.on("host0", ROUNDEL, *arguments), hosts.environment(**variables))


@pytest.mark.full
def test_the_example_trains_on_three_uneven_hosts(hosts, tmp_path):
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# ours\r\nhost0\r\nhost1\tslots=2\r\n\r\nhost2:1"
    )
    flags = "--hostfile", tmp_path / "hosts", "--log-level", "info"
    output = run_on_host0(hosts, "run", *flags, *launch.TRAIN_BRIEFLY, OMP_NUM_THREADS=1).stdout
    launch.assert_trained(output, 4)
    assert output.count(f"uses {BOTH_PATHS}") == 4


@pytest.mark.full
def test_the_pbs_script_trains_on_two_hosts_with_a_rank_for_each_gpu(hosts, tmp_path):
    (tmp_path / "nodes").write_text("host0\nhost2\n")
    hosts.set_login_variables("host2", CUDA_VISIBLE_DEVICES="0,1")
    job = {"PBS_NODEFILE": tmp_path / "nodes", "PBS_O_WORKDIR": launch.ROOT, "OMP_NUM_THREADS": 1}
    script = hosts.on("host0", "examples/batch/pbs.sh", "--epochs", 10)
    output = launch.succeed(script, hosts.environment(CUDA_VISIBLE_DEVICES="0", **job))
    hosts.set_login_variables("host2")
    launch.assert_trained(output, 3)
    rows = re.findall(rf"^(\d) +(host\d) +(\d) .* {BOTH_PATHS}$", output, re.MULTILINE)
    assert rows == [("0", "host0", "0"), ("1", "host2", "0"), ("2", "host2", "1")]


@pytest.mark.parametrize(
    "names", ["host[1-2]", "localhost,host1", "host1,10.77.0.1", "host0:1,host1:1,localhost:1"]
)
def test_the_guarantees_hold_wherever_rank_0_is(hosts, names):
    flags = "run", "-np", 3, "-H", names, "-i", "/my/key", "--control-port", 7070
    (hosts.folder / "calls").unlink(missing_ok=True)  # those of the cases before
    assert_guarantees(lambda *words, **more: run_on_host0(hosts, *flags, *words, **more), [2, 1])
    assert "-i /my/key" in hosts.ssh_calls()


def test_a_host_that_ssh_cannot_reach_is_named(hosts):
    finished = run_on_host0(hosts, "run", "-H", "host0:1,host9:1", "echo", "started")
    assert finished.returncode == 1
    assert "Could not resolve hostname host9" in finished.stdout
    assert "host9. Each host needs ssh without a password" in finished.stdout
    assert not launch.by_rank(finished.stdout)


def test_a_blocked_control_port_is_explained(hosts):
    rule = "ipproto", "tcp", "dport", 7071, "prohibit"
    launch.succeed(hosts.on("host1", "ip", "rule", "add", *rule))
    finished = run_on_host0(hosts, "run", "-H", "host1:1", "--control-port", 7071, "true")
    assert finished.returncode == 1
    assert "host1 cannot reach `roundel run` on port 7071 of 10.77.0.1" in finished.stdout
