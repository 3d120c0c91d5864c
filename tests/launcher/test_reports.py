"""`roundel --check-build` and `roundel doctor`."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import socket

import pytest
import torch

import roundel
from support import launch
from support.launch import ROUNDEL

CHECKLISTS = f"""Roundel v{roundel.__version__}:

Available Frameworks:
    [X] TensorFlow
    [X] PyTorch
    [ ] MXNet
    [X] Keras
    [X] JAX

Available Controllers:
    [X] MPI
    [ ] Gloo

Available Tensor Operations:
    [X] NCCL
    [ ] DDL
    [ ] CCL
    [X] MPI
    [ ] Gloo

"""


def build_report(program=ROUNDEL, **variables):
    return json.loads(launch.succeed([program, "--check-build", "--json"], variables))


def table_in(output):
    return [re.split(r"  +", line) for line in output.split("\n\n")[0].splitlines()[1:]]


@pytest.mark.parametrize("flags", ["--check-build", "-cb", "run --check-build", "run -cb"])
def test_the_checklists_are_horovods_with_a_reason_for_each_empty_box(flags):
    output = launch.succeed([ROUNDEL, *flags.split()])
    assert output.startswith(CHECKLISTS)
    reasons = re.findall(
        r"^    (\w+): \w", output.partition("Why some are not available:")[2], re.MULTILINE
    )
    assert sorted(reasons) == sorted(set(re.findall(r"\[ \] (\w+)", CHECKLISTS)))


def test_the_versions_are_those_that_a_script_would_get():
    report = build_report()
    mpi = re.search(r"[\d.]+\d", launch.succeed(["mpirun", "--version"]))[0]
    versions = report["versions"]
    assert versions["Python"] == platform.python_version()
    packages = {"PyTorch": "torch", "TensorFlow": "tensorflow-cpu", "Keras": "keras", "JAX": "jax"}
    for name, package in packages.items():
        assert versions[name] == importlib.metadata.version(package)
    assert versions["NCCL"] == ".".join(map(str, torch.cuda.nccl.version()))
    assert (versions["MPI"], versions["mpirun"]) == (f"Open MPI v{mpi}", f"Open MPI {mpi}")
    source = "import roundel.numpy as r; r.init()"
    log = launch.succeed(launch.python_on(1, "-c", source), {"ROUNDEL_LOG_LEVEL": "info"})
    assert f"reductions use {report['simd']}\n" in log


def test_a_broken_installation_is_still_reported(tmp_path):
    assert not re.search("mpi|cuda", launch.succeed(["readelf", "--dynamic", ROUNDEL]))
    for name in "libmpi.so.40", "libmpich.so.12":
        (tmp_path / name).write_text("damaged")
    report = build_report(LD_LIBRARY_PATH=tmp_path)
    assert report["frameworks"]["PyTorch"]["available"]
    assert not report["controllers"]["MPI"]["available"]
    assert f"{tmp_path}/libmpi.so.40: file too short" in report["controllers"]["MPI"]["reason"]

    (tmp_path / "torch-1.13.1.dist-info").mkdir()
    (tmp_path / "torch-1.13.1.dist-info/METADATA").write_text("Name: torch\nVersion: 1.13.1\n")
    report = build_report(PYTHONPATH=tmp_path, PATH=tmp_path)
    assert report["frameworks"]["PyTorch"]["reason"].startswith("1.13.1 is too old")
    assert report["versions"]["mpirun"] is None


def test_the_doctor_alone_examines_a_job_of_its_own():
    assert "sums correct" in launch.succeed([ROUNDEL, "doctor"], launch.unaided())
    output = launch.succeed([ROUNDEL, "doctor", "-np", 2], launch.unaided(CUDA_VISIBLE_DEVICES=""))
    host = socket.gethostname()
    assert [row[:3] + row[4:] for row in table_in(output)] == [
        [rank, host, rank, "none", "shared memory"] for rank in "01"
    ]
    assert re.search(r"sums correct; latency [\d.]+ us for 4 B; bandwidth [\d.]+ GB/s", output)
    assert output.endswith("No findings.\n")


@pytest.mark.parametrize(("transport", "is_serial"), [("ob1", False), ("ucx", True)])
def test_the_doctor_names_mpis_transport_and_thread_level(transport, is_serial):
    # UCX is made to take this host, and to keep to shared memory.
    variables = {
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
        "UCX_TLS": "sm,self",
    }
    variables |= {"OMPI_MCA_pml": transport, "ROUNDEL_MPI_THREADS_DISABLE": int(is_serial)}
    output = launch.succeed([ROUNDEL, "doctor", "-np", 2], variables)
    level = "SERIALIZED" if is_serial else "MULTIPLE"
    assert re.search(rf"MPI: Open MPI v\S+ over {transport}, with MPI_THREAD_{level}\n", output)


def test_the_doctor_lists_findings_once_with_their_fixes():
    mistakes = {
        "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c",
        "OMP_NUM_THREADS": 9999,
        "ROUNDEL_X": 1,
    }
    command = "mpirun", "-np", 2, "--bind-to", "none", ROUNDEL, "doctor"
    output = launch.succeed(command, {**mistakes, "ROUNDEL_SHARED_MEMORY": 0})
    assert [row[5] for row in table_in(output)] == ["MPI"] * 2
    before, _, findings = output.partition("Findings:")
    for text in "3 GPUs but only 2 ranks. Start the", "Set OMP_NUM_THREADS=", "ROUNDEL_X is not":
        assert (before.count(text), findings.count(text)) == (0, 1)
    if not os.path.exists("/dev/nvidiactl"):
        assert "- ranks 0-1: no NVIDIA driver is loaded; see whether" in findings


def test_the_doctor_tries_the_gpus_too(tmp_path):
    shutil.copy(ROUNDEL, tmp_path)
    shutil.copy(launch.ROOT / "build/cpp/tests/simulated_doctor", tmp_path / "roundel-doctor")
    command = tmp_path / "roundel", "doctor", "-np", 2
    output = launch.succeed(command, {"JOB_SCRATCH": tmp_path})
    assert [(row[4][:6], row[5][:4]) for row in table_in(output)] == [
        ("cuda:0", "NCCL"),
        ("cuda:1", "NCCL"),
    ]
    assert "Allreduce on the GPU: sums correct" in output
