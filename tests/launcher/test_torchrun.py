"""Jobs under torchrun, and `roundel run` in its place."""

import sys

import pytest

from support import launch
from support.launch import ROUNDEL

TORCHRUN = ROUNDEL.with_name("torchrun")
SUM = """
import os, sys, time, roundel.numpy as hvd
time.sleep(os.environ["RANK"] == sys.argv[1][-1])  # so that each job has one rank waiting
os.environ.update(MASTER_PORT="12355", RANK="0", WORLD_SIZE="1")
hvd.init()
total = hvd.allreduce(int(sys.argv[1]), op=hvd.Sum)
os.write(1, f"total {total}\\n".encode())
sys.exit(os.environ.get("TORCHELASTIC_RESTART_COUNT") == sys.argv[2])
"""


def test_the_example_trains():
    command = TORCHRUN, "--standalone", "--nproc-per-node=2", *launch.TRAIN_BRIEFLY[1:]
    launch.assert_trained(launch.succeed([*launch.on_loopback(), *command]), 2)


def test_two_jobs_stay_apart_and_one_restarts(tmp_path):
    (tmp_path / "sum.py").write_text(SUM)
    job = f"{TORCHRUN} --nproc-per-node=2 --max-restarts=1 --master-port"
    script = f"{job} 29500 sum.py 1 none & {job} 29501 sum.py 10 0 && wait $!"
    output = launch.succeed([*launch.on_loopback(), "sh", "-c", script], cwd=tmp_path)
    totals = [line for line in output.splitlines() if line.startswith("total")]
    assert sorted(totals) == ["total 2"] * 2 + ["total 20"] * 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from mpi4py import MPI; hvd.init()", "Start the job with: roundel run --mpi -np 2 "),
        ("hvd.init(); from mpi4py import MPI", "MPI_Init"),
    ],
)
def test_mpi4py_gets_no_world_of_its_own(source, message):
    command = TORCHRUN, "--nproc-per-node=2", "--no-python", sys.executable, "-c"
    source = f"import roundel.numpy as hvd; {source}; print('on', 'its own')"
    finished = launch.run([*launch.on_loopback(), *command, source])
    assert finished.returncode != 0
    assert message in finished.stdout
    assert "on its own" not in finished.stdout


def test_across_hosts_it_is_refused_with_the_line_to_use(tmp_path):
    (tmp_path / "my sum.py").write_text(SUM)
    variables = {"TORCHELASTIC_RUN_ID": "x", "RANK": 0, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}
    variables["GROUP_WORLD_SIZE"] = 2
    finished = launch.run([sys.executable, "my sum.py", 1], variables, cwd=tmp_path)
    assert finished.returncode == 1
    line = f"roundel run -H HOST,HOST... --nproc-per-node 4 {sys.executable} 'my sum.py' 1\n"
    assert finished.stdout.endswith(line)


@pytest.mark.parametrize(
    "line",
    [
        "--standalone --nproc-per-node=3 --tee 3 --log_dir logs --master-port 0 sum.py",
        "--nnodes 1 --nproc_per_node 3 --node_rank 0 --master_port 29555 -m sum",
        "-m --nnodes=1:1 --rdzv-backend=c10d --rdzv-endpoint=localhost:0 --nproc-per-node 3 sum",
    ],
)
def test_roundel_run_takes_a_line_of_torchruns(line, tmp_path):
    (tmp_path / "sum.py").write_text(SUM)
    output = launch.succeed([ROUNDEL, "run", *line.split(), 2, "never"], cwd=tmp_path)
    assert launch.by_rank(output) == [["total 6"]] * 3


def test_a_script_that_can_run_by_itself_does(tmp_path):
    launch.write_program(tmp_path / "shell.py", "echo by itself")
    (tmp_path / "bare.py").write_text("print('by Python')")
    (tmp_path / "bare.py").chmod(0o755)
    path = {"PATH": launch.with_first_on_path(tmp_path)}
    for script, output in ("shell.py", "[0] by itself\n"), ("bare.py", "[0] by Python\n"):
        for name in script, tmp_path / script:
            assert launch.succeed([ROUNDEL, "run", "-np", 1, name], path) == output


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("-H a:4,b:4,c --nnodes 2 --nproc-per-node 3", "  a: ranks 0-2\n  b: ranks 3-5\nCommand"),
        ("--nnodes 2", "--nnodes is 2, but the job has 1 host. `roundel run` is started once"),
        ("--nnodes 1:4", "use --min-np and --max-np"),
        ("--node-rank 1", "is started once"),
        ("-H a:2 --nproc-per-node 4", "--nproc-per-node is 4, but a has 2 slots"),
        ("-np 2 --nproc-per-node 4", "cannot be used with"),
        ("--standalone --nnodes 2", "is for one host"),
    ],
)
def test_the_flags_place_the_ranks_or_say_why_not(flags, text):
    assert text in launch.run([ROUNDEL, "run", "--dry-run", *flags.split(), "true"]).stdout
