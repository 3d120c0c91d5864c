"""Allreduces on fat trees that SimGrid simulates, beside its models of Open MPI's and MPICH's."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmark.programs import build_simulated_cluster
from benchmark.table import Figures

# Hosts on each leaf switch, and leaf switches. There is a spine switch for each host of a leaf, so
# the tree has its full bisection bandwidth.
FAT_TREES = {16: (4, 4), 128: (16, 8), 1024: (32, 32)}
# From 4 B to 64 MiB, and closer together where the algorithms change.
SIZES = [2**power for power in range(2, 27) if power % 2 == 0 or 14 < power < 22]
DATA, VOTED = "Roundel without its vote", "Roundel"
MODELS = {"Open MPI": "ompi", "MPICH": "mpich"}
PLATFORM = """<?xml version="1.0"?>
<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">
<platform version="4.1"><zone id="world" routing="Full">
  <cluster id="cluster" prefix="host" suffix="" radical="0-{last}" speed="1Gf"
    bw="100Gbps" lat="1us" sharing_policy="SPLITDUPLEX"
    topology="FAT_TREE" topo_parameters="2;{hosts},{leaves};1,{hosts};1,1"/>
</zone></platform>
"""
# Without the time of additions and copies, the results are the same on every machine.
SETTINGS = "network/model:SMPI", "smpi/simulate-computation:no", "contexts/stack-size:256"


def key_for(hosts: int, size: int) -> str:
    return f"simulated {hosts} {size}"


def simulate(hosts: int) -> Figures:
    """The seconds of an allreduce of each size. A wrong sum ends the benchmark."""
    ways = {DATA: ("data", "default"), VOTED: ("voted", "default")}
    ways |= {name: ("mpi", selector) for name, selector in MODELS.items()}
    on_leaf, leaves = FAT_TREES[hosts]
    program = build_simulated_cluster()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        platform = Path(folder, "platform.xml")
        platform.write_text(PLATFORM.format(last=hosts - 1, hosts=on_leaf, leaves=leaves))

        def run(name: str) -> dict[str, float]:
            print(f"simulating {hosts} hosts: {name}", file=sys.stderr)
            way, selector = ways[name]
            options = [f"--cfg={one}" for one in (*SETTINGS, f"smpi/coll-selector:{selector}")]
            command = [program, str(platform), way, *map(str, SIZES), *options]
            output = subprocess.check_output([*command, "--log=root.thres:error"], text=True)
            lines = (line.split() for line in output.splitlines())
            return {key_for(hosts, int(size)): float(seconds) for size, seconds in lines}

        return dict(zip(ways, pool.map(run, ways), strict=True))


def ratios(figures: Figures, name: str, hosts: int) -> dict[int, float]:
    """For each size, the time of `name` over that of the better model."""
    keys = {size: key_for(hosts, size) for size in SIZES}
    return {
        size: figures[name][key] / min(figures[model][key] for model in MODELS)
        for size, key in keys.items()
    }


def hosts_in(figures: Figures) -> list[int]:
    return [hosts for hosts in FAT_TREES if key_for(hosts, SIZES[0]) in figures.get(DATA, {})]
