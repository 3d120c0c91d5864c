"""Starting jobs from tests, always under a timeout."""

import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT = 240
PRELOADED_GPU = ROOT / "build/cpp/tests/libpreloaded_gpu.so"


def start(command, env=None, **options):
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT / "tests"),
        "OMPI_MCA_btl_tcp_if_include": "lo",  # whatever networks this machine is on
    }
    return subprocess.Popen(
        [str(word) for word in command],
        env={**environment, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finish(process, timeout=TIMEOUT):
    """Wait for a process from start(). A hang ends it, and shows in the output."""
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        process.terminate()  # mpirun passes this on to its ranks
        try:
            output = process.communicate(timeout=10)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            output = ""
        raise AssertionError(f"{process.args} hung for {timeout} s:\n{output}") from None
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def run(command, env=None, timeout=TIMEOUT, **options):
    return finish(start(command, env, **options), timeout)


def succeed(command, env=None, timeout=TIMEOUT, **options):
    """Run a command that must exit with 0, and return its output."""
    finished = run(command, env, timeout, **options)
    assert finished.returncode == 0, finished.stdout
    return finished.stdout


def simulating_gpus(scratch):
    """The variables that put a job's processes on simulated GPUs."""
    assert PRELOADED_GPU.exists(), "tools/test builds this"
    return {"LD_PRELOAD": str(PRELOADED_GPU), "JOB_SCRATCH": str(scratch)}


def python_on(ranks, *arguments):
    """The command for `ranks` Python processes. One rank means no launcher."""
    return [*(["mpirun", "-np", ranks] if ranks > 1 else []), sys.executable, *arguments]


@functools.cache
def can_pretend_hosts():
    """Open MPI 5's daemons refuse to talk over loopback."""
    return "(Open MPI) 4." in succeed(["mpirun", "--version"])


def python_on_hosts(slots, scratch, *arguments):
    """The same with `slots[i]` ranks on pretend host i: an Open MPI daemon each, on loopback."""
    hosts = ",".join(f"127.0.0.{2 + index}:{count}" for index, count in enumerate(slots))
    settings = {
        "plm_rsh_agent": ROOT / "tests/support/pretend_ssh",
        "plm_rsh_no_tree_spawn": 1,
        "btl": "self,tcp",
        "oob_tcp_if_include": "lo",
    }
    options = [word for name, value in settings.items() for word in ("--mca", name, value)]
    launcher = ["mpirun", "-np", sum(slots), "-H", hosts, "--bind-to", "none", *options]
    return ["env", f"PRETEND_HOSTS={scratch}", *launcher, sys.executable, *arguments]
