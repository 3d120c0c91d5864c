"""What this host has for the checks, and what it lacks. It imports none of what it looks for."""

import contextlib
import importlib.util
import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_check.layout import BUNDLE, MANIFEST, SITE, native

# Without one of these the run fails. The others only decide whether a check applies.
REQUIRED = "binaries", "gpu", "nccl", "roundel", "torch"
_SECONDS_TO_ANSWER = 120  # the first import of PyTorch from a cold disk is slow


@dataclass
class Host:
    """This host's versions and GPUs, and what it lacks."""

    facts: dict[str, str]
    gpus: list[str] = field(default_factory=list)  # their names
    missing: dict[str, str] = field(default_factory=dict)  # why, for each need that is not met


def examine(is_rehearsal: bool) -> Host:
    """Load each binary and the Python packages that all checks need, and look for the others."""
    manifest = json.loads(MANIFEST.read_text())
    host = Host({"commit": manifest["commit"], "python": platform.python_version()})
    problems = _load_binaries(manifest["binaries"]) or _start_a_job()
    if problems:
        host.missing["binaries"] = "\n".join(problems)
    with ThreadPoolExecutor() as pool:
        pytorch = pool.submit(_ask, sys.executable, "-c", _TORCH_FACTS)
        if not problems:
            _find_gpus(host, is_rehearsal)
            _load_roundel(host, manifest)
        is_there, answer = pytorch.result()
    version, _, sees_gpu = answer.rpartition(" ")
    if not is_there:
        host.missing["torch"] = f"{answer}; set PYTHON to the Python that has PyTorch and NumPy"
    elif sees_gpu != "True" and not is_rehearsal and host.gpus:
        host.missing["torch"] = f"PyTorch {version} sees no GPU; install a build for CUDA"
    else:
        host.facts["torch"] = version
    for package in "jax", "keras", "tensorflow":
        if importlib.util.find_spec(package) is None:
            host.missing[package] = f"{package} is not installed"
    if not shutil.which("gcc"):
        host.missing["gcc"] = "torch.compile needs gcc, which is not installed"
    if is_rehearsal or not sanitizer():
        why = "cannot run on a simulated GPU" if is_rehearsal else "is not installed"
        host.missing["compute-sanitizer"] = f"compute-sanitizer {why}"
    return host


def sanitizer() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit}/bin")


def library_path_with_nccl() -> str:
    """For the C++ checks, which do not load PyTorch, and must find the NCCL that it brings.

    They must run under a Python that cannot import roundel, so its own search cannot be used.
    """
    folders = []
    with contextlib.suppress(ModuleNotFoundError):
        if package := importlib.util.find_spec("nvidia.nccl"):
            folders = [f"{one}/lib" for one in package.submodule_search_locations or ()]
    return ":".join([*folders, os.environ["LD_LIBRARY_PATH"]])


_TORCH_FACTS = "import numpy, torch; print(torch.__version__, torch.cuda.is_available())"


def _ask(*command: str | Path, **variables: str) -> tuple[bool, str]:
    """Whether the command succeeded, and the last line of its output, or else of its errors."""
    try:
        answer = subprocess.run(
            command,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    lines = (answer.stderr if answer.returncode else answer.stdout).strip().splitlines()
    return answer.returncode == 0, lines[
        -1
    ] if lines else f"it exited with status {answer.returncode}"


def _load_binaries(names: list[str]) -> list[str]:
    lacking: dict[str, list[str]] = {}
    for name in names:
        path = BUNDLE / name
        if not path.is_file():
            causes = ["the file is missing; copy the whole bundle again"]
        elif ".so" not in path.name and not os.access(path, os.X_OK):
            causes = [
                (
                    "the file is not executable; copy the bundle with `cp -a` or tar, to a file "
                    "system that is not mounted noexec"
                )
            ]
        else:
            # The loader lists every library and symbol version that it cannot find.
            listing = subprocess.run(["ldd", path], capture_output=True, errors="replace")
            lines = (listing.stdout + listing.stderr).replace(f"{path}: ", "").splitlines()
            causes = [
                line.partition(" (required by")[0].strip()
                for line in lines
                if "not found" in line or listing.returncode != 0
            ]
        for cause in dict.fromkeys(causes):
            lacking.setdefault(cause, []).append(name)
    problems = [f"{', '.join(files)}: {cause}" for cause, files in lacking.items()]
    if any("version" in cause for cause in lacking):
        problems.append("Build the bundle on a system that is no newer than this one")
    return problems


def _start_a_job() -> list[str]:
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()
    except OSError as error:
        return [f"jobs need loopback, which is down ({error}); as root: ip link set lo up"]
    works, answer = _ask(SITE / "bin/roundel", "run", "-np=2", "true")
    return [] if works else [f"no job can start: {answer}"]


def _find_gpus(host: Host, is_rehearsal: bool) -> None:
    command = native("gpu_checks", is_rehearsal), "--no-intro", "--minimal", "--test-case=describe"
    works, answer = _ask(*command, LD_LIBRARY_PATH=library_path_with_nccl())
    facts: dict[str, Any] = json.loads(answer) if works else {"problem": answer}
    host.gpus = facts.pop("gpus", [])
    for need, key in ("gpu", "problem"), ("nccl", "nccl_problem"):
        if key in facts:
            host.missing[need] = facts.pop(key)
    host.facts |= facts


def _load_roundel(host: Host, manifest: dict[str, str]) -> None:
    if manifest["extension_suffix"] != sysconfig.get_config_var("EXT_SUFFIX"):
        host.missing["roundel"] = (
            f"the bundle is for Python {manifest['python']}, but {sys.executable} is "
            f"{platform.python_version()}. Set PYTHON to a matching interpreter, or build the "
            "bundle again with --python"
        )
        return
    works, answer = _ask(sys.executable, "-c", "import roundel.numpy")
    if not works:
        host.missing["roundel"] = answer
