"""One build under other MPIs than the system's Open MPI 4."""

import functools
import re
import shutil
import sys
from pathlib import Path

import pytest

from support import launch, listening
from support.guarantees import assert_guarantees
from support.network import network

pytestmark = pytest.mark.external

INIT = "import roundel.numpy as hvd; hvd.init()"


@pytest.fixture(scope="module")
def open_mpi_5():
    return launch.open_mpi_5() / "bin", "Open MPI v5."


@pytest.fixture(scope="module")
def mpich(tmp_path_factory):
    mpirun = shutil.which("mpirun.mpich")
    launch.need(mpirun, "Debian's mpich")
    folder = tmp_path_factory.mktemp("mpich")
    (folder / "mpirun").symlink_to(mpirun)
    # The name that mpi4py's wheel links against, which Debian lacks.
    (folder / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return folder, "MPICH 4."


@pytest.fixture(scope="module")
def intel():
    return launch.mpi_from_pypi("impi-rt") / "bin", "Intel(R) MPI"


@pytest.fixture(scope="module")
def mpich_5():
    return launch.mpi_from_pypi("mpich") / "bin", "MPICH 5."


@pytest.fixture(
    scope="module",
    params=["open_mpi_5", "mpich", "intel", pytest.param("mpich_5", marks=pytest.mark.full)],
)
def installation(request):
    """The folder of an mpirun, and the start of its library's name."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """A folder with the system's programs, but not its mpirun, which would win over a wheel's."""
    folder = tmp_path_factory.mktemp("tools")
    for program in Path("/usr/bin").iterdir():
        if not program.name.startswith("mpi"):
            (folder / program.name).symlink_to(program)
    return folder


@pytest.fixture
def run(installation, tools):
    def run_with(*arguments, **more):
        variables = launch.unaided(PATH=f"{installation[0]}:{tools}", **more)
        return launch.run([launch.ROUNDEL, "run", *arguments], variables, cwd=launch.ROOT)

    return run_with


@pytest.mark.full
def test_the_example_trains_under_its_own_mpirun_across_hosts(installation, tools, tmp_path):
    folder, name = installation
    hosts_flags = ("-H", "host0,host1") if "Open" in name else ("-hosts", "host0,host1", "-ppn", 1)
    with network(tmp_path, 2) as hosts:
        variables = hosts.environment(PATH=f"{tmp_path}:{tools}", OMP_NUM_THREADS=1)
        variables |= dict.fromkeys(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], 1)
        command = hosts.on(
            "host0",
            (folder / "mpirun").resolve() if "MPICH" in name else folder / "mpirun",
            *hosts_flags,
            "-np",
            2,
        )
        launch.assert_trained(launch.succeed([*command, *launch.TRAIN_BRIEFLY], variables), 2)


def test_the_guarantees_hold_and_the_doctor_names_the_launchers_library(installation, run):
    doctor = run("-np", 2, launch.ROUNDEL, "doctor", ROUNDEL_SHARED_MEMORY=0).stdout
    assert re.search(f"MPI: {re.escape(installation[1])}.*, with MPI_THREAD_MULTIPLE", doctor), (
        doctor
    )
    assert "sums correct" in doctor
    assert_guarantees(functools.partial(run, "-np", 3), [3])


def test_mpi4py_gets_the_same_world_whichever_starts_mpi(installation, run):
    ours = "hvd.init(MPI.COMM_WORLD.Dup()); print(hvd.size(), MPI.COMM_WORLD.size)"
    for first in "import roundel.numpy as hvd", f"{INIT}; hvd.shutdown()":
        source = f"{first}; from mpi4py import MPI; {ours}"
        finished = run("-np", 2, sys.executable, "-c", source, LD_LIBRARY_PATH=installation[0])
        assert (finished.returncode, launch.by_rank(finished.stdout)) == (0, [["2 2"]] * 2), (
            finished.stdout
        )


def test_a_job_on_one_host_listens_on_loopback_only(run):
    finished = run("-np", 2, sys.executable, "-c", listening.PROGRAM)
    assert launch.by_rank(finished.stdout) == [["open: []"]] * 2, finished.stdout


def test_they_hold_across_hosts(installation, tools, tmp_path):
    with network(tmp_path, 2) as hosts:
        # Intel's would take libfabric's sockets provider, which loses a failing rank's last words.
        path = f"{installation[0]}:{tmp_path}:{tools}"
        variables = hosts.environment(PATH=path, FI_PROVIDER="tcp")
        flags = "-H", "host1:2,host0:1", "-p", 2222, "--network-interfaces", "net0"

        def run(*arguments, **more):
            command = hosts.on("host0", launch.ROUNDEL, "run", *flags, *arguments)
            return launch.run(command, variables | more)

        assert_guarantees(run, [2, 1])
        last_variable = run("printenv", "zone", zone="north").stdout
        assert launch.by_rank(last_variable) == [["north"]] * 3
        assert "-p 2222" in hosts.ssh_calls()


def test_the_sites_mpi_wins_over_a_wheels_unless_the_wheels_mpirun_is_used(intel):
    path = {"PATH": launch.with_first_on_path(intel[0])}
    report = launch.succeed([launch.ROUNDEL, "--check-build"], path)
    assert "    MPI: Open MPI v4" in report
    assert "    mpirun: Open MPI 4" in report
    assert re.search(r"MPI library: /\S*libmpi.so.40, since it is on the library path", report)
    mpirun = intel[0] / "mpiexec", "-launcher", "fork", "-iface", "lo", "-np", 2
    doctor = launch.succeed([*mpirun, launch.ROUNDEL, "doctor"])
    assert f"since it came with {intel[0]}/hydra_pmi_proxy, which started this process" in doctor


@pytest.mark.parametrize(
    ("mpirun", "source", "variables", "both"),
    [
        (
            "mpirun.mpich",
            f"import ctypes; ctypes.CDLL('libmpi.so.40'); {INIT}",
            {},
            "Hydra's mpirun started this job.* is Open MPI v4.*the program had loaded it",
        ),
        (
            "mpirun",
            INIT,
            {"ROUNDEL_MPI_LIBRARY": "libmpich.so.12"},
            "Open MPI's mpirun started this job.* is MPICH 4.*ROUNDEL_MPI_LIBRARY names it",
        ),
    ],
    ids=["loaded", "named"],
)
def test_a_library_of_the_other_family_is_an_error_that_names_both(mpirun, source, variables, both):
    finished = launch.run([mpirun, "-np", 2, sys.executable, "-c", source], variables)
    assert finished.returncode != 0
    assert re.search(both, finished.stdout), finished.stdout


def test_srun_gets_the_plugin_of_the_library_and_intel_needs_slurms_too(intel, mpich, tmp_path):
    launch.write_program(tmp_path / "srun", "echo pmi2 pmix")

    def plan(folder, **variables):
        variables |= {"PATH": f"{tmp_path}:{folder}", "SLURM_JOB_NODELIST": "a,b"}
        return launch.succeed([launch.ROUNDEL, "run", "--dry-run", "-np", 2, "true"], variables)

    assert "srun --mpi=pmix" in plan("/usr/bin")
    assert "srun --mpi=pmi2" in plan(mpich[0])
    named = {"ROUNDEL_MPI_LIBRARY": intel[0].parent / "lib/libmpi.so.12"}
    assert "srun --mpi=pmi2" in plan("", I_MPI_PMI_LIBRARY="/usr/lib/libpmi2.so", **named)
    assert f"{intel[0]}/mpirun -hosts a,b" in plan("/usr/bin", SLURM_MPI_TYPE="pmi2", **named)
    assert "only with I_MPI_PMI_LIBRARY set" in plan("/usr/bin", **named)


@pytest.mark.full
def test_the_conformance_suite_passes(run):
    finished = run("-np", 5, launch.ROOT / "build/cpp/tests/conformance_processes", "--no-colors")
    assert finished.stdout.count("Status: SUCCESS") == 5, finished.stdout
