"""Collectives over TCP, beside MPI's from C: on loopback, and between distant hosts."""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmark.job import UNBOUND, Contender
from benchmark.peers import WORKER, arguments_for_cpp
from benchmark.programs import build_from_c, build_from_cpp
from benchmark.rows import MPIS

MPI = MPIS["system"]
SIZES = ["4B", "256KiB", "4MiB", "64MiB"]
STEP = "mlp"
DELAY = 1e-3  # seconds from any host to any other
DELAYED_CALLS = {"allreduce": "MPI_Allreduce", "allgather": "MPI_Iallgatherv"}
HOSTS = 2, 4, 8, 16


def _only_tcp(device: str) -> tuple[str, ...]:
    choices = {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": device}
    return tuple(word for choice in choices.items() for word in ("--mca", *choice))


def on_loopback() -> list[Contender]:
    launcher = "mpirun", *UNBOUND, *_only_tcp("lo")
    ours = [sys.executable, *WORKER, "roundel"]
    return [
        Contender("Roundel", ours, [*SIZES, STEP], launcher, {"ROUNDEL_SHARED_MEMORY": "0"}),
        Contender(
            MPI, [build_from_c()], arguments_for_cpp(dict.fromkeys(SIZES, "allreduce")), launcher
        ),
    ]


def far_apart(library: Path | None) -> Iterator[tuple[int, list[Contender]]]:
    """For each number of hosts, yield the contenders for a 4 B call, while those hosts exist."""
    from support.network import network

    programs = {
        "Roundel": (build_from_cpp(library), "allgather"),
        MPI: (build_from_c(), "iallgatherv"),
    }
    for count in HOSTS:
        with (
            tempfile.TemporaryDirectory() as folder,
            network(folder, count) as hosts,
            hosts.delayed(DELAY) as device,
        ):
            mpirun = "mpirun", *UNBOUND, *_only_tcp(device), "--host", ",".join(hosts.names)
            # MPI cannot know that these hosts share their cores, and would spin on them.
            mpirun += "--mca", "mpi_yield_when_idle", "1"
            launcher = tuple(map(str, hosts.on("host0", *mpirun)))
            path = {"PATH": f"{folder}:{os.environ['PATH']}", "OMPI_MCA_plm_rsh_agent": "ssh"}
            contenders = []
            for name, (program, gather) in programs.items():
                rows = ["allreduce", "allreduce", "1", "allgather", gather, str(count)]
                # A rank that leaves the barrier a hop early waits longer, and its partner less.
                contenders.append(Contender(name, [program], rows, launcher, path, statistics.mean))
            yield count, contenders
