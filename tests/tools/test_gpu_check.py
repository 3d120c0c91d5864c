"""The bundle of tools/gpu-check, moved to a folder of another name and rehearsed there."""

import json
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from support import launch

TOOL = launch.ROOT / "tools/gpu-check"
MPI_AND_COMPILERS = (
    *(f"usr/lib/*/lib{name}*.so*" for name in ("mpi", "open-", "pmix", "hwloc")),
    *(f"usr/bin/{name}*" for name in ("mpirun", "mpiexec", "orte", "prte", "gcc", "g++")),
)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    built = tmp_path_factory.mktemp("built") / "bundle"
    with launch.locked("wheel"):
        launch.succeed([TOOL, "--bundle", built], timeout=900)
    return built.rename(tmp_path_factory.mktemp("moved") / "a bundle")


@pytest.fixture
def copy(bundle, tmp_path):
    """One that a test may damage."""
    return shutil.copytree(bundle, tmp_path / "copy")


def bare_host():
    """The start of a command that has only loopback, and no MPI, compiler or checkout to use."""
    launch.need(shutil.which("ip"), "iproute2")
    files = {path.resolve() for pattern in MPI_AND_COMPILERS for path in Path("/").glob(pattern)}
    folders = [launch.ROOT / name for name in ("build", "examples", "tests", "tools")]
    folders += Path(sys.prefix).glob("lib/*/site-packages/roundel")
    steps = [
        "ip link set lo up",
        *(f"mount --bind /dev/null {shlex.quote(str(path))}" for path in files),
        *(f"mount -t tmpfs none {shlex.quote(str(path))}" for path in folders),
        "if mpirun --version 2>/dev/null; then exit 99; fi",
        'exec "$@"',
    ]
    return *launch.unshare("--net", "--mount"), "sh", "-ec", "\n".join(steps), "sh"


def rehearse(bundle, out, *flags, prefix=(), **variables):
    """Returns the process, and each job's entry in the summary."""
    command = [*prefix, bundle / "run", "--rehearse", "--out", out, *flags]
    variables = {"PYTHONPATH": None, "CUDA_VISIBLE_DEVICES": None, **variables}
    finished = launch.run(command, launch.unaided(**variables), timeout=540, cwd="/")
    summary = json.loads((out / "summary.json").read_text())
    assert summary["finished"], finished.stdout
    assert summary["passed"] == (finished.returncode == 0), finished.stdout
    return finished, {entry["job"]: entry for entry in summary["checks"]}


def statuses(jobs):
    return [(job, entry["status"]) for job, entry in jobs.items()]


def test_it_fits_its_limit_and_lists_the_main_job_first(bundle):
    assert sum(path.stat().st_size for path in bundle.rglob("*")) <= 48 << 20
    listed = launch.succeed([bundle / "run", "--list"])
    assert [line.split()[0] for line in listed.splitlines()[:2]] == ["load", "train"]
    assert launch.succeed([TOOL, "--list"]) == listed


def test_on_a_bare_host_ranks_share_one_gpu_through_nccl_and_survive_a_dead_peer(bundle, tmp_path):
    flags = "--only", "dead-peer,kernels", "--only=conformance"
    batch_job = {"SLURM_JOB_NODELIST": "elsewhere[1-2]", "HOME": None}
    finished, jobs = rehearse(bundle, tmp_path, *flags, prefix=bare_host(), **batch_job)
    assert statuses(jobs) == [
        ("load", "passed"),
        ("sharing on 2 ranks through NCCL", "passed"),
        ("conformance on 3 ranks through NCCL", "passed"),
        ("conformance on 4 ranks through NCCL", "passed"),
        ("dead-peer on 3 ranks through NCCL", "passed"),
        ("kernels on 1 rank", "passed"),
    ], finished.stdout
    assert "This run used a simulated GPU" in finished.stdout
    assert (tmp_path / "log.txt").read_text().count("survived: ") == 2


def test_where_nccl_refuses_a_shared_gpu_it_has_one_rank_and_the_host_has_the_rest(
    bundle, tmp_path
):
    flags = "--only=conformance,dead-peer"
    finished, jobs = rehearse(bundle, tmp_path, flags, SIMULATED_NCCL_IGNORES_HOSTID=1)
    assert statuses(jobs)[1:] == [
        ("sharing on 2 ranks through NCCL", "skipped"),
        ("conformance on 1 rank through NCCL", "passed"),
        ("conformance on 4 ranks through the host", "passed"),
        ("dead-peer", "skipped"),
    ], finished.stdout
    assert finished.returncode == 0
    assert "NCCL did not accept ranks that share a GPU" in finished.stdout


def test_it_goes_on_past_a_failure_and_stops_a_hang_in_time(copy, tmp_path):
    programs = copy / "gpu_check/programs"
    (programs / "dead_peer.py").write_text("print('no rank has survived')")
    (programs / "tensors.py").write_text("raise KeyError('planted')")
    (programs / "resnet.py").write_text("import time; print('stuck'); time.sleep(600)")
    flags = "--only=dead-peer,allocator,bandwidth,resnet-speed,doctor", "--minutes=0.5"
    finished, jobs = rehearse(copy, tmp_path, *flags, CUDA_VISIBLE_DEVICES="0,1,2")
    assert [status for _, status in statuses(jobs)] == [
        *["passed", "failed", "failed", "passed"],
        *["not run"] * 2,
    ], finished.stdout
    assert finished.returncode == 1
    assert "KeyError: 'planted'" in finished.stdout


def test_a_signal_ends_the_job_and_keeps_its_output(copy, tmp_path):
    started = tmp_path / "started"
    (copy / "gpu_check/programs/resnet.py").write_text(
        f"import os, time; print('stuck'); open({str(started)!r}, 'w').write(str(os.getpid()));"
        "time.sleep(600)"
    )
    flags = "--rehearse", "--only=resnet-speed,fallback", "--out", tmp_path
    process = launch.start([copy / "run", *flags], {"CUDA_VISIBLE_DEVICES": None})
    launch.wait_until(lambda: started.exists() and started.read_text())
    process.send_signal(signal.SIGHUP)
    assert launch.finish(process).stdout.count("SIGHUP stopped the run") == 2
    assert "[0] stuck" in (tmp_path / "log.txt").read_text()
    assert not Path("/proc", started.read_text()).exists()


def test_a_cpp_check_that_runs_no_case_fails(copy, tmp_path):
    plan = copy / "gpu_check/plan.py"
    plan.write_text(plan.read_text().replace('_cases("bandwidth")', '_cases("renamed")'))
    _, jobs = rehearse(copy, tmp_path, "--only=bandwidth")
    assert statuses(jobs)[1:] == [("bandwidth on 1 rank", "failed")]


def test_a_loopback_that_is_down_is_named(bundle, tmp_path):
    finished, _ = rehearse(bundle, tmp_path, prefix=launch.unshare("--net"))
    assert "jobs need loopback, which is down" in finished.stdout


def test_what_keeps_the_binaries_from_loading_is_named(copy, tmp_path):
    checks = copy / "native/gpu_checks"
    checks.write_bytes(checks.read_bytes().replace(b"libhwloc.so.15", b"libhwloc.so.99"))
    (copy / "site/bin/roundel").chmod(0o644)
    (copy / "native/simulated_doctor").unlink()
    finished, jobs = rehearse(copy, tmp_path)
    assert statuses(jobs) == [("load", "failed")]
    for cause in (
        "native/gpu_checks: libhwloc.so.99 => not found",
        "site/bin/roundel: the file is not executable",
        "native/simulated_doctor: the file is missing",
    ):
        assert cause in finished.stdout


def test_under_another_python_the_cpp_checks_still_run(copy, tmp_path):
    manifest = json.loads((copy / "bundle.json").read_text())
    manifest |= {"python": "3.9", "extension_suffix": ".cpython-39.so"}
    (copy / "bundle.json").write_text(json.dumps(manifest))
    finished, jobs = rehearse(copy, tmp_path, "--only=resnet-speed,bandwidth")
    assert [status for _, status in statuses(jobs)] == ["failed", "passed", "not run"]
    assert "the bundle is for Python 3.9" in finished.stdout


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, "no GPU is visible"),
        ({"SIMULATED_DRIVER": "12020"}, "the NVIDIA driver is too old"),
    ],
)
def test_it_says_why_it_cannot_run(bundle, tmp_path, variables, reason):
    finished, _ = rehearse(bundle, tmp_path, **variables)
    assert finished.returncode == 1
    assert reason in finished.stdout


def test_bad_flags_are_refused_before_anything_is_built_or_replaced(tmp_path):
    (tmp_path / "run").write_text("mine")
    for flags, reason in (
        (["--bundle", tmp_path], "exists and is not a bundle"),
        (["--bundle", tmp_path / "new", "--python", "no-such-python"], "cannot run no-such-python"),
        (["--bundle"], "--bundle needs a value"),
        (["--only", "trian"], "there is no check 'trian'"),
    ):
        finished = launch.run([TOOL, *flags])
        assert finished.returncode != 0
        assert reason in finished.stdout
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.full
@pytest.mark.parametrize("visible", ["0", "GPU-5e,GPU-07,GPU-c1,GPU-99"])
def test_every_check_passes_on_a_bare_host_and_prints_no_time(bundle, tmp_path, visible):
    finished, jobs = rehearse(bundle, tmp_path, prefix=bare_host(), CUDA_VISIBLE_DEVICES=visible)
    listed = launch.succeed([bundle / "run", "--list"]).splitlines()
    passed = {entry["check"] for entry in jobs.values() if entry["status"] == "passed"}
    assert finished.returncode == 0, finished.stdout
    skipped = {"sanitizer", "reduce-overhead", *["fsdp"] * (visible == "0")}
    assert {line.split()[0] for line in listed} - passed == skipped
    assert ("sharing" in passed) == (visible == "0")
    for ranks in 2, 3:
        assert (
            "the weights are within" in jobs[f"train on {ranks} ranks through NCCL"]["results"][0]
        )
    assert not re.search(r"\d (us|ms|GB/s)\b", finished.stdout)


@pytest.mark.full
def test_the_compiled_step_passes_where_there_is_a_compiler(bundle, tmp_path):
    finished, jobs = rehearse(bundle, tmp_path, "--only=reduce-overhead")
    assert jobs["reduce-overhead on 2 ranks through NCCL"]["status"] == "passed", finished.stdout


@pytest.mark.full
def test_training_that_learns_but_is_not_that_of_one_process_fails(copy, tmp_path):
    example = copy / "examples/train_digits.py"
    example.write_text(example.read_text().replace("batch[hvd.rank() ::", "batch[0 ::"))
    finished, jobs = rehearse(copy, tmp_path, "--only=train", CUDA_VISIBLE_DEVICES="0,1,2")
    assert [status for _, status in statuses(jobs)] == ["passed", "failed", "failed"]
    assert "Tensor-likes are not close" in finished.stdout
