"""What init() says of a job that was started badly."""

import os
import re
import sys

import pytest

from support import launch
from support.launch import ROUNDEL

INIT = "import roundel.numpy as hvd; hvd.init(); hvd.shutdown(); hvd.init()"
RANK_1 = "import os, sys, time\nif os.environ['RANK'] == '1': "


def warnings_of(flags, source=INIT, **variables):
    command = [*flags.split(), sys.executable, "-c", source]
    return re.findall(
        "warning: (.*)", launch.succeed(command, {"CUDA_VISIBLE_DEVICES": "", **variables})
    )


def test_each_kind_of_waste_gets_one_warning_and_a_good_launch_none():
    assert warnings_of("mpirun -np 2 --bind-to none") == []
    assert warnings_of(f"{ROUNDEL} run -np 1", OMP_NUM_THREADS=None) == []
    (alone,) = warnings_of("", CUDA_VISIBLE_DEVICES="GPU-a,GPU-b,GPU-c")
    assert "3 GPUs but only 1 rank" in alone
    (pinned,) = warnings_of("mpirun -np 1")
    assert "pinned to one core" in pinned
    (crowded,) = warnings_of("mpirun -np 2 --bind-to none", OMP_NUM_THREADS=os.cpu_count() * 2)
    assert f"{os.cpu_count() * 4} compute threads" in crowded


def test_pytorchs_own_count_of_threads_is_the_one_that_counts():
    source = "import torch, roundel.torch as hvd; torch.set_num_threads(999); hvd.init()"
    (crowded,) = warnings_of("", source)
    assert "999 compute threads" in crowded


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": 0, "WORLD_SIZE": 3}, "WORLD_SIZE says that there are 3 processes"),
        (
            {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0},
            "srun started 4 tasks, but MPI gives a world of 1",
        ),
    ],
)
def test_tasks_that_would_each_train_alone_raise(variables, message):
    finished = launch.run(launch.python_on(1, "-c", INIT), variables)
    assert finished.returncode == 1
    assert f"CollectiveError: {message}" in finished.stdout


def test_a_start_up_past_its_limit_names_the_step_and_the_late_rank():
    source = f"{RANK_1}time.sleep(600)\n{INIT}"
    finished = launch.run(
        [ROUNDEL, "run", "-np", 2, "--start-timeout", 2, sys.executable, "-c", source]
    )
    assert finished.returncode == 1
    assert "init() has run for 2 s, and is waiting in MPI_Init" in finished.stdout
    assert "init() is waiting for rank 1 on " in finished.stdout


def test_a_rank_that_ends_without_init_ends_the_others_wait():
    finished = launch.run(
        [ROUNDEL, "run", "-np", 2, sys.executable, "-c", f"{RANK_1}sys.exit()\n{INIT}"]
    )
    assert finished.returncode == 1
    assert finished.stdout.endswith(
        "ended without calling init(), while other ranks wait for it there. "
        "Every rank must call init()\n"
    )


def test_a_rank_that_quits_without_leaving_is_named():
    source = f"{INIT}\n{RANK_1}os._exit(0)\nhvd.barrier()"
    finished = launch.run([ROUNDEL, "run", "-np", 2, sys.executable, "-c", source])
    assert finished.returncode != 0
    assert re.search("roundel: rank 1 on .* exited without shutting Roundel down", finished.stdout)


@pytest.mark.full
def test_a_late_rank_is_reported_and_waited_for():
    source = f"{RANK_1}time.sleep(35)\n{INIT}"
    output = launch.succeed([ROUNDEL, "run", "-np", 2, sys.executable, "-c", source])
    assert "warning: init() has run for 30 s, and is waiting in MPI_Init" in output
    assert "roundel: init() is waiting for rank 1 on " in output
