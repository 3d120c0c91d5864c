"""Runs one job of the plan with the bundle's launcher, on this host's loopback."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpu_check import host
from gpu_check.layout import NATIVE, SITE, native
from gpu_check.plan import Job

GRACE_SECONDS = 2

# A scheduler's variables would spread a job over the allocation.
_FOREIGN = "SLURM_", "LSB_", "PBS_", "JSM_", "PMI_", "PMIX_"
_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
_DEFAULTS = {
    "NCCL_DEBUG": "WARN",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # each rank would take most of a shared GPU
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}
# NCCL refuses two ranks on one GPU of one host. With a host id each they talk through sockets.
_AS_HOSTS = "sh", "-c", 'NCCL_HOSTID=rank$RANK exec "$@"', "sh"
_SOCKETS_ONLY = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}
# API errors are not reported, since Roundel probes for a CUDA context with a call that may fail.
_MEMCHECK = "--tool=memcheck", "--report-api-errors=no", "--error-exitcode=1"


@dataclass(frozen=True)
class Ending:
    """How a job has ended."""

    status: int | None  # None if it was stopped at its limit
    output: str

    def results(self) -> list[str]:
        """The lines that the ranks have printed for the summary."""
        return re.findall(r"^\[ *\d+\] result: (.*)", self.output, re.MULTILINE)


def prepare_environment(is_rehearsal: bool) -> None:
    """Make this process's variables those that every job starts from."""
    for name in [name for name in os.environ if name.startswith(_FOREIGN)]:
        del os.environ[name]
    os.environ.update(_DEFAULTS | dict(os.environ) | _ON_LOOPBACK)
    if is_rehearsal:
        # The frameworks must not find a real GPU, and the simulation has one unless told otherwise.
        simulated = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        os.environ.update(
            GPU_CHECK_REHEARSAL="1", SIMULATED_GPUS=simulated, CUDA_VISIBLE_DEVICES=""
        )


def run(job: Job, gpus: int, is_rehearsal: bool, is_over: Callable[[], bool]) -> Ending:
    """Run a job, and stop it as soon as `is_over()` returns True."""
    variables = {"ROUNDEL_GPU_PATH": job.path, **job.check.variables}
    name, *arguments = job.check.program
    command: list[str | Path]
    if job.check.is_native:
        command = [native(name, is_rehearsal), *arguments]
        variables["LD_LIBRARY_PATH"] = host.library_path_with_nccl()
    else:
        command = [sys.executable, "-m", f"gpu_check.programs.{name}", *arguments]
        if is_rehearsal:
            # By its bare name, since LD_PRELOAD cannot hold a path with a space.
            command[:0] = "env", "LD_PRELOAD=libpreloaded_gpu.so"
            variables["LD_LIBRARY_PATH"] = f"{NATIVE}:{os.environ['LD_LIBRARY_PATH']}"
    if "compute-sanitizer" in job.check.needs:
        command[:0] = str(host.sanitizer()), *_MEMCHECK
    if job.path == "nccl" and job.ranks > gpus:
        command[:0] = _AS_HOSTS
        variables |= _SOCKETS_ONLY
    flags = "--no-mpi", f"-np={job.ranks}", f"--grace-period={GRACE_SECONDS}"
    command[:0] = SITE / "bin/roundel", "run", *flags

    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile("w+", errors="replace") as output,
    ):
        process = subprocess.Popen(
            command,
            env=os.environ | variables | {"JOB_SCRATCH": scratch},
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        while (status := process.poll()) is None and not is_over():
            time.sleep(0.05)
        _stop(process)
        output.seek(0)
        return Ending(status, output.read())


def _stop(launcher: subprocess.Popen[bytes]) -> None:
    """The launcher ends its ranks, and they end by themselves if it has to be killed."""
    launcher.terminate()
    try:
        launcher.wait(2 * GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        launcher.kill()
