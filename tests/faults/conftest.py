"""Faults with real processes, which take the runtime, the bindings and the launcher together."""

import sys
from dataclasses import dataclass

import pytest

from support import launch
from support.network import Network, network


@dataclass
class Place:
    """Where `roundel run` puts three ranks: here, or on a namespace host each."""

    hosts: Network | None
    starter: str = "--mpi"

    def host_of(self, rank):
        return f"host{rank}" if self.hosts else r"\S+"

    def start(self, *arguments, flags=(), **variables):
        command = [launch.ROUNDEL, "run", self.starter, *flags]
        variables = {"PYTHONPATH": launch.ROOT / "tests", "OMP_NUM_THREADS": 1, **variables}
        if self.hosts is None:
            return launch.start([*command, "-np", 3, sys.executable, *arguments], variables)
        command += "-H", "host[0-2]:1", sys.executable, *arguments
        return launch.start(self.hosts.on("host0", *command), self.hosts.environment(**variables))

    def run(self, *arguments, **options):
        return launch.finish(self.start(*arguments, **options))


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with network(tmp_path_factory.mktemp("network"), 3) as made:
        yield made


@pytest.fixture(params=["--no-mpi", pytest.param("--mpi", marks=pytest.mark.full)])
def one_host(request):
    return Place(None, request.param)


@pytest.fixture
def three_hosts(hosts):
    return Place(hosts)


@pytest.fixture(params=["--no-mpi", pytest.param("--mpi", marks=pytest.mark.full), "three_hosts"])
def place(request):
    if request.param == "three_hosts":
        return request.getfixturevalue("three_hosts")
    return Place(None, request.param)
