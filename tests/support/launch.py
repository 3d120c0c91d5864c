"""Starting jobs from tests, always under a timeout."""

import contextlib
import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TIMEOUT = 240
ROUNDEL = Path(sys.executable).with_name("roundel")
EXAMPLE = ROOT / "examples/train_digits.py"
TRAIN_BRIEFLY = sys.executable, EXAMPLE, "--epochs", 10
PRELOADED_GPU = ROOT / "build/cpp/tests/libpreloaded_gpu.so"


def need(condition, what):
    """Skip a test for want of something, except in CI."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def start(command, env=None, **options):
    """Start a command. `env` adds to the environment, and removes the variables set to None."""
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT / "tests"),
        # With it, print() is several writes, and plain mpirun may put other output between them.
        "PYTHONUNBUFFERED": None,
        "PYTHONDONTWRITEBYTECODE": None,  # or every rank would compile PyTorch's source anew
        "OMPI_MCA_btl_tcp_if_include": "lo",  # whatever networks this machine is on
        **(env or {}),
    }
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(
        [str(word) for word in command],
        env={name: str(value) for name, value in environment.items() if value is not None},
        **{**streams, "text": True, **options},
    )


def finish(process, timeout=TIMEOUT, progress=lambda: None):
    """Wait for a process from start(). A hang ends it, and shows in the output.

    It has hung when the timeout passes with no change in what `progress` returns.
    """
    before = progress()
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        if progress() != before:
            return finish(process, timeout, progress)
        process.terminate()  # mpirun passes this on to its ranks
        try:
            output = process.communicate(timeout=10)[0]
        except subprocess.TimeoutExpired as still_open:  # a child holds the pipe
            process.kill()
            output = (still_open.output or b"").decode(errors="replace")
        raise AssertionError(f"{process.args} hung for {timeout} s:\n{output}") from None
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def run(command, env=None, timeout=TIMEOUT, **options):
    return finish(start(command, env, **options), timeout)


def succeed(command, env=None, timeout=TIMEOUT, **options):
    """Run a command that must exit with 0, and return its output."""
    finished = run(command, env, timeout, **options)
    assert finished.returncode == 0, finished.stdout
    return finished.stdout


def unaided(**variables):
    """An `env` without the MPI settings that the test suite exports, as a user would have it."""
    aids = [name for name in os.environ if name.startswith(("OMPI_", "PRTE_"))]
    return {**dict.fromkeys([*aids, "OMP_NUM_THREADS"]), **variables}


def unshare(*flags):
    """A command prefix for new namespaces. Most users, containers and chroots may not make any."""
    refusal = run(["unshare", *flags, "true"]).stdout.strip()
    need(not refusal, f"the right to make namespaces ({refusal})")
    return "unshare", *flags


def on_loopback():
    """A command prefix that leaves only loopback, since torchrun listens on every interface."""
    script = 'ip link set lo up; hostname localhost; exec "$@"'
    return *unshare("--net", "--uts"), "sh", "-ec", script, "sh"


def by_rank(output):
    """Split the output of `roundel run` by its `[rank]` tags, into each rank's lines."""
    lines = {}
    for rank, line in re.findall(r"^\[ *(\d+)\] (.*)$", output, re.MULTILINE):
        lines.setdefault(int(rank), []).append(line)
    return [lines.get(rank, []) for rank in range(max(lines, default=-1) + 1)]


def assert_trained(output, ranks):
    """Check that examples/train_digits.py has run on that many ranks, and has learned."""
    assert f"on {ranks} rank(s)" in output, output
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) >= 95, output


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)


def family_of(process):
    """The ids of a process and its descendants, each before its own children."""
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return [process, *(one for child in children for one in family_of(int(child)))]


def write_program(path, shell_text):
    path.write_text(f"#!/bin/sh\n{shell_text}\n")
    path.chmod(0o755)


def with_first_on_path(folder):
    return f"{folder}:{os.environ['PATH']}"


@contextlib.contextmanager
def locked(name):
    """Gives build/NAME, and keeps pytest's other workers from building there meanwhile."""
    folder = ROOT / "build" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def path_for_fastai():
    """A PYTHONPATH with the last PyTorch under which fastai 2.8 can be imported."""
    with locked("torch-for-fastai") as folder:
        if not any(folder.glob("torch-2.15.*.dist-info")):
            install = sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--upgrade"
            succeed([*install, "--target", folder, "torch==2.15.*"], timeout=900)
    return f"{folder}:{ROOT / 'tests'}"


def build_wheels(folder):
    """Build the wheels of roundel and roundel-horovod, from what tools/test has compiled."""
    build = sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"
    with locked("wheel") as compiled:
        setting = f"--config-settings=build-dir={compiled}"
        succeed([*build, setting, ROOT, ROOT / "bindings/horovod"], cwd=folder)
    return sorted(folder.glob("*.whl"))


def lend_packages(prefix):
    """Lets another environment import our packages, after its own."""
    borrowed = next(prefix.glob("lib/*/site-packages")) / "borrowed.pth"
    borrowed.write_text(sysconfig.get_path("platlib"))


def find_conda():
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    need(conda, "micromamba, mamba or conda, for packages from conda-forge")
    return conda


def create_conda_environment(prefix, *packages):
    succeed(
        [find_conda(), "create", "-y", "-p", prefix, "-c", "conda-forge", *packages], timeout=1200
    )


def open_mpi_5():
    """Install Open MPI 5 if need be, and return its prefix."""
    with locked("openmpi5") as prefix:
        if not (prefix / "bin/mpirun").exists():
            create_conda_environment(prefix, "openmpi=5")
    return prefix


def mpi_from_pypi(project):
    """Install an MPI into a prefix of its own, since two would overwrite each other. Return it."""
    with locked(project) as prefix:
        if not (prefix / "bin/mpirun").exists():
            install = sys.executable, "-m", "pip", "install", "--ignore-installed"
            succeed([*install, "--only-binary=:all:", f"--prefix={prefix}", project], timeout=900)
    return prefix


def real_horovod():
    """Return the prefix of Horovod's conda environment, which has its own MPI and Python."""
    with locked("bench/horovod") as prefix:
        if not (prefix / "bin/horovodrun").exists():
            packages = "horovod=0.28.1", "pytorch=2.1.*=cpu*", "numpy<2", "mpi4py"
            create_conda_environment(prefix, *packages)
    return prefix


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
    return [*mpirun_on_hosts(slots, scratch), sys.executable, *arguments]


def mpirun_on_hosts(slots, scratch):
    """For `slots[i]` ranks on pretend host i: an Open MPI daemon each, on loopback."""
    hosts = ",".join(f"127.0.0.{2 + index}:{count}" for index, count in enumerate(slots))
    settings = {
        "plm_rsh_agent": ROOT / "tests/support/pretend_ssh",
        "plm_rsh_no_tree_spawn": 1,
        "btl": "self,tcp",
        "oob_tcp_if_include": "lo",
    }
    options = [word for name, value in settings.items() for word in ("--mca", name, value)]
    launcher = ["mpirun", "-np", sum(slots), "-H", hosts, "--bind-to", "none", *options]
    return ["env", f"PRETEND_HOSTS={scratch}", *launcher]
