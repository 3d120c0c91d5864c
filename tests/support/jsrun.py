"""Stands in for IBM's jsrun, by the resource-set rules of OLCF's guide to Summit.

-n sets in all, -r on each host; in each set -a tasks, -c cores and -g GPUs, all of which every task
of the set sees. The hosts are those of LSB_MCPU_HOSTS after the launch node, and have JSRUN_GPUS
each. The tasks run here, under Open MPI daemons on loopback.
"""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support import launch


def from_flags(flags, cores_on, gpus):
    tasks = []
    sets = flags.n or flags.r * len(cores_on)
    if sets % flags.r or sets // flags.r > len(cores_on):
        sys.exit("jsrun: could not find enough resources")
    for host in list(cores_on)[: sets // flags.r]:
        cores = cores_on[host] // flags.r if flags.c == "ALL_CPUS" else int(flags.c)
        own = gpus // flags.r if flags.g == "ALL_GPUS" else int(flags.g)
        packed = re.fullmatch(r"none|rs|packed:(\d+)", flags.b)[1]
        if flags.r * cores > cores_on[host] or flags.r * own > gpus:
            sys.exit("jsrun: could not find enough resources")
        if flags.a * int(packed or 1) > cores:
            sys.exit("jsrun: the tasks of a resource set need more cores than it has")
        for index in range(flags.r):
            seen = range(index * own, (index + 1) * own)
            tasks += [(host, list(seen), packed or cores)] * flags.a
    return tasks


def from_file(path, cores_on, gpus):
    header, tasks = [], []
    for line in Path(path).read_text().splitlines():
        entry = re.fullmatch(
            r"rank: (\d+): \{ hostname: (\S+); cpu: \* ; gpu: \* ; mem: \* \}", line
        )
        if entry and int(entry[1]) == len(tasks) and entry[2] in cores_on:
            tasks.append((entry[2], list(range(gpus)), cores_on[entry[2]]))
        else:
            header.append(line)
    # Every rank of a host asks for all of it.
    sharing = ["overlapping_rs", *(f"oversubscribe_{part}" for part in ("cpu", "gpu", "mem"))]
    if sorted(header) != ["cpu_index_using: logical", *(f"{key}: allow" for key in sharing)]:
        sys.exit(f"jsrun: bad ERF file: {header}")
    return tasks


def become_task(tasks, command):
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    host, gpus, threads = tasks[rank]
    neighbours = [index for index, task in enumerate(tasks) if task[0] == host]
    variables = {k: v for k, v in os.environ.items() if not k.startswith("OMPI_COMM_WORLD")}
    variables = {
        "OMP_NUM_THREADS": threads,
        **variables,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)),
        "JSM_NAMESPACE_RANK": rank,
        "JSM_NAMESPACE_SIZE": len(tasks),
        "JSM_NAMESPACE_LOCAL_RANK": neighbours.index(rank),
        "JSM_NAMESPACE_LOCAL_SIZE": len(neighbours),
        "JSRUN_HOST": host,
    }
    os.execvpe(command[0], command, {name: str(value) for name, value in variables.items()})


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag, default in (
        ("-n", 0),
        ("-r", 1),
        ("-a", 1),
        ("-c", "1"),
        ("-g", "0"),
        ("-b", "packed:1"),
    ):
        parser.add_argument(flag, type=type(default), default=default)
    parser.add_argument("--erf_input")
    parser.add_argument("--task", type=json.loads)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    flags = parser.parse_args()
    if flags.task:
        become_task(flags.task, flags.command)
    words = os.environ["LSB_MCPU_HOSTS"].split()[2:]
    cluster = (
        dict(zip(words[::2], map(int, words[1::2]), strict=True)),
        int(os.environ["JSRUN_GPUS"]),
    )
    tasks = from_file(flags.erf_input, *cluster) if flags.erf_input else from_flags(flags, *cluster)
    slots = list(collections.Counter(task[0] for task in tasks).values())
    task = sys.executable, "-m", "support.jsrun", f"--task={json.dumps(tasks)}", *flags.command
    with tempfile.TemporaryDirectory() as scratch:
        command = [*launch.mpirun_on_hosts(slots, scratch), *task]
        sys.exit(subprocess.call([str(word) for word in command]))


def environment(folder, allocation, gpus):
    """The variables of an LSF job on a cluster that has this jsrun."""
    launch.need(launch.can_pretend_hosts(), "Open MPI 4")
    launch.write_program(folder / "jsrun", f'exec {sys.executable} -m support.jsrun "$@"')
    return {
        "PATH": launch.with_first_on_path(folder),
        "OMP_NUM_THREADS": None,
        "LSB_JOBID": 1,
        "LSB_MCPU_HOSTS": allocation,
        "JSRUN_GPUS": gpus,
    }


if __name__ == "__main__":
    main()
