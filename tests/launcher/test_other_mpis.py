"""Open MPI 5 from conda-forge, and MPICH with a build of its own."""

import functools
import re
import shutil
import sys

import pytest

from support import launch, listening
from support.guarantees import assert_guarantees
from support.network import network

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def open_mpi_5():
    prefix = launch.open_mpi_5()
    return launch.ROUNDEL, prefix / "bin", {"LD_LIBRARY_PATH": prefix / "lib"}, "Open MPI v5."


@pytest.fixture(scope="module")
def mpich(tmp_path_factory):
    launch.need(shutil.which("mpirun.mpich"), "Debian's mpich and libmpich-dev")
    site = tmp_path_factory.mktemp("mpich")
    install = sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"
    settings = (
        "setup-args=-Dmpicxx=mpicxx.mpich",
        "setup-args=-Dcuda=disabled",
        "build-dir=build/mpich",
    )
    options = [f"--config-settings={setting}" for setting in settings]
    launch.succeed([*install, "--target", site, *options, launch.ROOT], timeout=1200)
    return site / "bin/roundel", site / "bin", {"PYTHONPATH": site}, "MPICH "


@pytest.fixture(scope="module", params=["open_mpi_5", "mpich"])
def installation(request):
    """The launcher, a folder for the PATH, other variables, and the start of the library's name."""
    return request.getfixturevalue(request.param)


def run_with(installation, *arguments, **more):
    roundel, folder, variables, _ = installation
    variables = launch.unaided(PATH=launch.with_first_on_path(folder), **variables)
    return launch.run([roundel, "run", *arguments], variables | more, cwd=launch.ROOT)


@pytest.mark.full
def test_the_example_trains(installation):
    launch.assert_trained(run_with(installation, "-np", 2, *launch.TRAIN_BRIEFLY).stdout, 2)


def test_the_guarantees_hold(installation):
    *_, library = installation
    report = run_with(installation, "--check-build").stdout
    assert f"    MPI: {library}" in report
    assert f"    mpirun: {library.replace('v', '')}" in report
    doctor = run_with(installation, "-np", 2, installation[0], "doctor").stdout
    assert re.search(f"MPI: {library}.* over (ob1|ucx|ch4:ucx), with MPI_THREAD_MULTIPLE", doctor)
    assert_guarantees(functools.partial(run_with, installation, "-np", 3), [3])


def test_a_job_on_one_host_listens_on_loopback_only(installation):
    _, _, variables, _ = installation
    path = f"{variables.get('PYTHONPATH', '')}:{launch.ROOT / 'tests'}".lstrip(":")
    finished = run_with(
        installation, "-np", 2, sys.executable, "-c", listening.PROGRAM, PYTHONPATH=path
    )
    assert launch.by_rank(finished.stdout) == [["open: []"]] * 2, finished.stdout


def test_they_hold_across_hosts(installation, tmp_path):
    roundel, folder, variables, _ = installation
    with network(tmp_path, 2) as hosts:
        variables = hosts.environment(**variables)
        variables["PATH"] = f"{folder}:{variables['PATH']}"
        flags = "-H", "host1:2,host0:1", "-p", 2222, "--network-interfaces", "net0"

        def run(*arguments, **more):
            return launch.run(
                hosts.on("host0", roundel, "run", *flags, *arguments), variables | more
            )

        assert_guarantees(run, [2, 1])
        assert "-p 2222" in hosts.ssh_calls()


def test_the_other_familys_mpirun_is_an_error_in_init(mpich):
    source = "import roundel.numpy as hvd; hvd.init()"
    finished = launch.run(["mpirun.mpich", "-np", 2, sys.executable, "-c", source])
    assert finished.returncode != 0
    assert "Hydra's mpirun started 2 tasks, but MPI gives a world of 1" in finished.stdout
    assert "Roundel's MPI, Open MPI v" in finished.stdout
    assert "run: pip install --force-reinstall" in finished.stdout


def test_intel_mpi_gets_srun_only_with_slurms_pmi_library(mpich, tmp_path):
    launch.write_program(tmp_path / "srun", "echo pmi2")
    job = {"PATH": launch.with_first_on_path(tmp_path), "SLURM_JOB_NODELIST": "a,b"}

    def plan(version, **variables):
        launch.write_program(tmp_path / "mpirun", f"echo '{version}'")
        return run_with(mpich, "--dry-run", "-np", 2, "true", **job, **variables).stdout

    intel = "Intel(R) MPI Library for Linux* OS, Version 2021.9 Build"
    assert f"{tmp_path}/mpirun -hosts a,b" in plan(intel, SLURM_MPI_TYPE="pmi2")
    assert "only with I_MPI_PMI_LIBRARY set" in plan(intel)
    assert "srun --mpi=pmi2" in plan(intel, I_MPI_PMI_LIBRARY="/usr/lib/libpmi2.so")
    assert "srun --mpi=pmi2" in plan("HYDRA build details: Version: 4.0.2")
    assert "srun --mpi=pmi2" in plan("mpiexec version 1.2.4")


@pytest.mark.full
def test_the_cpp_tests_pass_on_mpich(mpich, tmp_path):
    launch.succeed(
        ["meson", "setup", tmp_path, launch.ROOT, "-Dmpicxx=mpicxx.mpich", "-Dcuda=disabled"]
    )
    launch.succeed(["meson", "test", "-C", tmp_path], timeout=1200)
