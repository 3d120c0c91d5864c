"""Under an imitation of jsrun, which cannot be installed."""

import re
import sys

import pytest

from support import jsrun, launch
from support.guarantees import assert_guarantees
from support.launch import ROUNDEL

SUMMIT = "batch3 1 h41n01 42 h41n02 42 "


def test_each_gpu_of_each_compute_node_gets_a_rank_that_sees_them_all(tmp_path):
    show = "echo $JSRUN_HOST $LOCAL_RANK $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"
    output = launch.succeed(
        [ROUNDEL, "run", "sh", "-c", show], jsrun.environment(tmp_path, SUMMIT, 6)
    )
    lines = [line.split() for (line,) in launch.by_rank(output)]
    assert [line[:3] for line in lines] == [
        [host, str(place), "0,1,2,3,4,5"] for host in ("h41n01", "h41n02") for place in range(6)
    ]
    assert all(int(line[3]) <= 7 for line in lines)  # and not jsrun's own 42


@pytest.mark.parametrize("slots", [[1, 1], [2, 1]], ids=["flags", "file"])
def test_the_guarantees_hold(tmp_path, slots):
    job = jsrun.environment(tmp_path, SUMMIT, 1)

    def run(*arguments, **more):
        command = ROUNDEL, "run", "-np", sum(slots), *arguments
        return launch.run(command, job | more, cwd=launch.ROOT)

    assert_guarantees(run, slots)


@pytest.mark.full
def test_the_lsf_script_trains(tmp_path):
    job = jsrun.environment(tmp_path, SUMMIT, 1) | {"OMP_NUM_THREADS": 1}
    output = launch.succeed(["examples/batch/lsf.sh", "--epochs", 10], job, cwd=launch.ROOT)
    launch.assert_trained(output, 2)


def test_the_line_that_init_suggests_for_one_rank_on_six_gpus_gives_six(tmp_path):
    job = jsrun.environment(tmp_path, "batch3 1 h41n01 42", 6) | {"OMP_NUM_THREADS": 1}
    source = "import roundel.numpy as r; r.init(); print(f'local rank {r.local_rank()}')"

    def local_ranks_and_advice(line):
        output = launch.succeed([*line.split(), sys.executable, "-c", source], job)
        return sorted(re.findall(r"local rank (\d)", output)), re.findall("`(jsrun .*?)`", output)

    ranks, (advice,) = local_ranks_and_advice("jsrun -bpacked:7 -g6 -a1 -c42 -r1")
    assert ranks == ["0"]
    assert local_ranks_and_advice(advice) == (list("012345"), [])
