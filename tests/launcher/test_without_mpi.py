"""Jobs on one host, which need no MPI."""

import csv
import functools
import os
import socket
import sys
from pathlib import Path

import pytest

from support import launch
from support.guarantees import assert_guarantees
from support.launch import ROUNDEL

SUM = "import roundel.numpy as hvd; hvd.init(); print(hvd.allreduce(hvd.rank(), op=hvd.Sum))"


def run(*arguments, **variables):
    return launch.run([ROUNDEL, "run", *arguments], launch.unaided(**variables), cwd=launch.ROOT)


def run_source(ranks, source, *flags, **variables):
    return run("--no-mpi", "-np", ranks, *flags, sys.executable, "-c", source, **variables)


def test_the_guarantees_hold():
    assert_guarantees(functools.partial(run, "--no-mpi", "-np", 3), [3])


def test_mpirun_is_used_only_if_there_is_one_and_the_command_may_call_mpi(tmp_path):
    launch.succeed([sys.executable, "-m", "venv", "--without-pip", tmp_path])
    lacks_mpi4py = tmp_path / "bin/python"

    def starter(*arguments, **variables):
        plan = run("--dry-run", "-np", 2, *arguments, **variables).stdout
        return plan.splitlines()[0].partition("started by ")[2].split(" of ")[0]

    local = "the local launcher, without MPI"
    assert starter(lacks_mpi4py, "train.py") == local
    assert starter(sys.executable, "train.py") == "mpirun"
    assert starter("sh", "job.sh") == "mpirun"
    assert starter("--mpi", lacks_mpi4py, "train.py") == "mpirun"
    assert starter("--no-mpi", "sh", "job.sh") == local
    assert starter(sys.executable, "train.py", PATH=tmp_path) == local
    assert starter("-H", f"{socket.gethostname()}:2", "true", PATH=tmp_path) == local


def test_other_hosts_need_mpi_and_the_error_says_how_to_get_it(tmp_path):
    finished = run("--dry-run", "-H", "a:1,b:1", "true", PATH=tmp_path)
    assert finished.returncode == 1
    assert "pip install 'roundel[mpi]'" in finished.stdout
    assert "on this host alone" in run("--dry-run", "--no-mpi", "-H", "a:1,b:1", "true").stdout


@pytest.mark.parametrize("shared_memory", [1, 0])
def test_sets_subsets_and_a_second_init_work_and_load_no_mpi(shared_memory):
    source = """if 1:
        import numpy as np, roundel.numpy as hvd
        hvd.init(process_sets=[ends := hvd.ProcessSet([0, 2])])
        rank = hvd.rank()
        assert not hvd.mpi_enabled() and not hvd.mpi_threads_supported()
        print(set(hvd.allreduce(np.full(3_000_000, rank), op=hvd.Sum).tolist()))
        print(rank != 1 and hvd.allgather_object(rank, process_set=ends))
        for comm in [2, 1] if rank else [0], None:
            hvd.shutdown()
            hvd.init(comm)
            print(hvd.allgather_object(rank))
        assert "libmpi" not in open("/proc/self/maps").read()
    """
    finished = run_source(3, source, ROUNDEL_SHARED_MEMORY=shared_memory)
    assert finished.returncode == 0, finished.stdout
    assert launch.by_rank(finished.stdout) == [
        ["{3}", "[0, 2]", "[0]", "[0, 1, 2]"],
        ["{3}", "False", "[2, 1]", "[0, 1, 2]"],
        ["{3}", "[0, 2]", "[2, 1]", "[0, 1, 2]"],
    ]


@pytest.mark.parametrize(
    ("rank_1_does", "message"),
    [
        ("hvd.shutdown(); sys.exit()", "cannot start again, because rank 1 has exited"),
        ("os.kill(os.getpid(), 9)", "roundel: rank 1 on "),
    ],
)
def test_a_rank_that_has_gone_is_not_waited_for(rank_1_does, message):
    source = f"import os, sys\n{SUM}\nif hvd.rank() == 1: {rank_1_does}\nhvd.shutdown(); hvd.init()"
    finished = run_source(2, source, ROUNDEL_SHARED_MEMORY=0)
    assert finished.returncode != 0
    assert message in finished.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    "project",
    [None, *(pytest.param(name, marks=pytest.mark.external) for name in ("mpich", "impi-rt"))],
)
def test_a_program_that_starts_mpi_gets_no_world_of_its_own(project):
    library = launch.mpi_from_pypi(project) / "lib/libmpi.so.12" if project else "libmpi.so.40"
    source = f"import ctypes; ctypes.CDLL('{library}', 0x100).MPI_Init(0, 0); print('alone')"
    finished = run_source(2, source)
    assert finished.returncode != 0
    assert "alone" not in finished.stdout
    assert "was started without MPI, but the program seems to call it; add --mpi" in finished.stdout


@pytest.mark.parametrize("starter", ["--no-mpi", "--mpi"])
def test_a_script_may_remove_or_change_the_launchers_variables(starter):
    source = f"""if 1:
        import os
        for name in list(os.environ):
            if name.endswith(("RANK", "WORLD_SIZE")) and not name.startswith("PMIX"):
                del os.environ[name]
        os.environ.update(RANK="0", WORLD_SIZE="1")
        {SUM}
    """
    finished = run(starter, "-np", 3, sys.executable, "-c", source)
    assert launch.by_rank(finished.stdout) == [["3"]] * 3, finished.stdout


@pytest.mark.parametrize(("flag", "has_mpi"), [("--mpi", 1), ("--no-mpi", 0)])
def test_a_sweeps_choice_reaches_its_trials(flag, has_mpi, tmp_path):
    source = f"{SUM}; print('has', int(hvd.mpi_enabled()))"
    sweep = ROUNDEL, "sweep", flag, "-np=2", "--vary=x=1", "--metric=has", "--dir", tmp_path
    launch.succeed([*sweep, sys.executable, "-c", source])
    with open(tmp_path / "results.csv") as table:
        assert [float(row["has"]) for row in csv.DictReader(table)] == [has_mpi]


# It claims to be rank 1, and prints what rank 0 then sends.
STRANGER = """
import os, socket, sys
os.setuid(65534)
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect("\\0" + sys.argv[1])
    try:
        connection.send((1).to_bytes(8, sys.byteorder))
        print(connection.recv(1))
    except ConnectionError:
        print(b"")
"""


def rendezvous_sockets_of(process):
    own = {os.readlink(path) for path in Path(f"/proc/{process}/fd").iterdir() if path.exists()}
    rows = (line.split() for line in Path("/proc/net/unix").read_text().splitlines())
    return [
        row[7][1:]
        for row in rows
        if row[7:] and f"socket:[{row[6]}]" in own and "roundel-" in row[7]
    ]


def test_another_user_cannot_take_a_ranks_place(tmp_path):
    launch.need(os.geteuid() == 0, "root, to be another user")
    source = f"""if 1:
        import os, time, roundel.numpy
        if os.environ["RANK"] == "0": print(os.getpid())
        else:
            while not os.path.exists("go"): time.sleep(0.01)
        {SUM}
    """
    command = ROUNDEL, "run", "--no-mpi", "-np", 2, sys.executable, "-c", source
    job = launch.start(command, cwd=tmp_path)
    try:
        process = job.stdout.readline().split()[1]
        launch.wait_until(lambda: rendezvous_sockets_of(process))
        (name,) = rendezvous_sockets_of(process)
        assert launch.succeed([sys.executable, "-c", STRANGER, name]) == "b''\n"
    finally:
        (tmp_path / "go").touch()
    assert launch.by_rank(launch.finish(job).stdout) == [["1"]] * 2


def test_a_sweep_and_a_restart_need_no_mpi(tmp_path):
    source = f"""if 1:
        import os, sys
        {SUM}
        print("total", hvd.allreduce(int(sys.argv[2]), op=hvd.Sum))
        sys.exit(os.environ.get("ROUNDEL_RESTART_COUNT") == "0")
    """
    (tmp_path / "job.py").write_text(source)
    no_mpirun = launch.unaided(PATH=tmp_path)
    sweep = ROUNDEL, "sweep", "-np=2", "--vary=x=3,4", "--metric=total", "--dir=sweep", "job.py"
    launch.succeed(sweep, no_mpirun, cwd=tmp_path)
    with open(tmp_path / "sweep/results.csv") as table:
        assert [float(row["total"]) for row in csv.DictReader(table)] == [6, 8]
    job = ROUNDEL, "run", "-np=2", "--max-restarts=1", "--report=run.html", "job.py", "--x", 5
    output = launch.succeed(job, no_mpirun, cwd=tmp_path)
    assert "restart 1: 2 ranks" in output
    assert launch.by_rank(output)[1][-1] == "total 10"
    assert (tmp_path / "run.html").exists()
