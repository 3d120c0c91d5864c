"""`roundel sweep`. See also test_sweep_resume.py, and experiments/ for its parts."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from support import launch
from support.launch import ROUNDEL
from support.network import network
from support.slurm import slurm
from support.sweeps import logs, results, sweep

JOINS = """
import os, socket, roundel.numpy as hvd
hvd.init()
print("on", socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"))
print("ranks =", hvd.allreduce(1, op=hvd.Sum))
"""


def test_a_grid_carries_on_past_a_failure_and_ends_with_a_table(tmp_path):
    trial = "sh", "-c", 'echo "$@" >> ran; test $0 != 2 && echo loss=$0.$2 trial: {trial}', "{a}"
    grid = "--vary", "a=1,2", "--vary", "b=5,75", *trial
    finished = launch.finish(sweep(tmp_path, *grid))
    assert finished.returncode == 1
    assert "[4/4] trial" in finished.stdout
    assert "trial  a  b   loss  trial (printed)  outcome" in finished.stdout
    assert [[*row.values()][:6] for row in results(tmp_path)] == [
        ["1", "1", "5", "1.5", "1", "finished"],
        ["2", "1", "75", "1.75", "2", "finished"],
        ["3", "2", "5", "", "", "failed with 1"],
        ["4", "2", "75", "", "", "failed with 1"],
    ]
    for flags, runs in ([], 4), (["--retry-failed"], 6), (["--vary", "c=0"], 10):
        launch.finish(sweep(tmp_path, *flags, *grid))
        assert (tmp_path / "ran").read_text().count("\n") == runs


def test_each_trial_has_its_own_report_and_earlier_ones_are_kept(tmp_path):
    def run(values):
        trial = "sh", "-c", "echo $ROUNDEL_REPORT $HOROVOD_TIMELINE"
        files = {"ROUNDEL_REPORT": "a.b/run.html", "HOROVOD_TIMELINE": "DYNAMIC"}
        return launch.finish(sweep(tmp_path, "--vary", f"n={values}", *trial, **files)).stdout

    assert "leaves out" not in run("1,2")
    assert "leaves out 2 earlier trials" in run("3")
    assert "3 of 3 trials had ended" in run("1,2,3")
    assert logs(tmp_path) == [f"a.b/run-{number}.html DYNAMIC\n" for number in (1, 2, 3)]


def test_arguments_reach_a_trial_and_the_csv_as_text(tmp_path):
    lines = [r"--name '$(touch hacked) `id`'", "--name '=1+1'", r'--name "a,\"b\";"', "--name -2"]
    (tmp_path / "trials").write_text("\ufeff# notes\r\n\r\n" + " # why\r\n".join(lines))
    assert launch.finish(sweep(tmp_path, "--file", "trials", "printf", "%.0s%s")).returncode == 0
    assert logs(tmp_path) == ["$(touch hacked) `id`", "=1+1", 'a,"b";', "-2"]
    names = [row["name"] for row in results(tmp_path)]
    assert names == ["$(touch hacked) `id`", "'=1+1", 'a,"b";', "-2"]


def test_a_bad_line_is_cited_before_anything_starts(tmp_path):
    (tmp_path / "trials").write_text("good\n\n--name 'open\n")
    finished = launch.finish(sweep(tmp_path, "--file", "trials", "touch"))
    assert (finished.returncode, os.listdir(tmp_path)) == (2, ["trials"])
    assert finished.stdout.startswith("roundel: error: trials:3: ")


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT, signal.SIGUSR1])
def test_it_resumes_without_repeating_what_has_finished(tmp_path, sent):
    """The trials that are interrupted exit with 0, as one that has saved does."""
    script = """trap "exit 0" INT USR1; echo $1 $$ >> ran
        while [ $1 -gt 2 -a -e hold ]; do sleep 0.05; done"""
    command = "--slots-per-host", 2, "--vary", "n=1,2,3,4,5", "sh", "-c", script
    for name in "hold", "ran":
        (tmp_path / name).touch()
    first = sweep(tmp_path, *command)
    launch.wait_until(lambda: (tmp_path / "ran").read_text().count("\n") == 4)
    assert "another sweep is running" in launch.finish(sweep(tmp_path, *command)).stdout
    first.send_signal(sent)
    assert launch.finish(first).returncode != 0
    processes = (tmp_path / "ran").read_text().split()[1::2]
    launch.wait_until(lambda: not any(Path("/proc", one).exists() for one in processes))

    (tmp_path / "hold").unlink()
    with open(tmp_path / "out/state.jsonl", "a") as state:
        state.write('{"trial":3,"sta')
    assert launch.finish(sweep(tmp_path, *command)).returncode == 0
    assert sorted((tmp_path / "ran").read_text().split()[::2]) == [*"1233445"]
    assert [row["outcome"] for row in results(tmp_path)] == ["finished"] * 5


def test_a_metric_is_found_however_much_is_printed_after_it(tmp_path):
    trial = "sh", "-c", "echo \"{'eval_loss': '4.278'}\"; seq 300000"
    launch.finish(sweep(tmp_path, "--metric", "eval_loss", "--vary", "n=1", *trial))
    assert results(tmp_path)[0]["eval_loss"] == "4.278"


def test_what_a_trial_leaves_running_has_the_grace_period(tmp_path):
    trial = "sh", "-c", "echo loss=9; (sleep {wait}; echo loss=1) &"
    flags = "--grace-period", 2, "--slots-per-host", 2, "--vary", "wait=0.2,600"
    output = launch.finish(sweep(tmp_path, *flags, *trial)).stdout
    assert [row["loss"] for row in results(tmp_path)] == ["1", "9"]
    assert output.count("left processes running") == 1
    assert "trial 2 (wait=600) left processes running" in output


def test_trials_share_the_gpus_that_they_are_given_and_start_apart(tmp_path):
    script = "echo $CUDA_VISIBLE_DEVICES; touch $1; until [ -e 4 ]; do sleep 0.02; done"
    flags = "--gpus", "1,2", "--per-gpu", 2, "--stagger", 0.3, "--vary", "n=1,2,3,4"
    job = sweep(tmp_path, *flags, "sh", "-c", script, CUDA_VISIBLE_DEVICES="4,5,GPU-6")
    assert launch.finish(job).returncode == 0
    assert sorted(logs(tmp_path)) == ["5\n", "5\n", "GPU-6\n", "GPU-6\n"]
    seconds = [float(row["seconds"]) for row in results(tmp_path)]
    assert all(s >= least for s, least in zip(seconds, [0.9, 0.6, 0.3, 0], strict=True))


def test_trials_of_two_ranks_run_on_each_host(tmp_path):
    flags = "--dir", tmp_path / "out", "-H", "host0:1,host1:1", "-np", 2, "--metric", "ranks"
    command = ROUNDEL, "sweep", *flags, "--vary", "n=1,2,3", sys.executable, "-c", JOINS
    with network(tmp_path, 2) as hosts:
        launch.succeed(hosts.on("host0", *command), hosts.environment())
    assert [row["ranks"] for row in results(tmp_path)] == ["2"] * 3
    assert {row["host"] for row in results(tmp_path)} == {"host0", "host1"}
    for row, log in zip(results(tmp_path), logs(tmp_path), strict=True):
        assert log.count(f"on {row['host']}") == 2


@pytest.mark.external
def test_it_fills_a_slurm_allocation(tmp_path):
    with network(tmp_path, 2) as hosts, slurm(hosts) as cluster:
        for ranks, gpus in (1, ["0", "1"]), (2, ["0,1"]):
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            flags = (
                "--dir",
                tmp_path / "out",
                "-np",
                ranks,
                "--vary",
                f"n={','.join('1234'[: 4 // ranks])}",
            )
            job = "salloc", "--nodes=2", "--gpus-per-node=2", "--ntasks-per-node=2"
            finished = cluster.run(*job, ROUNDEL, "sweep", *flags, sys.executable, "-c", JOINS)
            assert finished.returncode == 0, finished.stdout
            assert {row["ranks"] for row in results(tmp_path)} == {str(ranks)}
            places = {tuple(log.partition("on ")[2].split()[:2]) for log in logs(tmp_path)}
            assert places == set(itertools.product(["host0", "host1"], gpus)), logs(tmp_path)
