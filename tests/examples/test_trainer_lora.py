"""The stock Trainer script, on several ranks and with faults, against one undisturbed process."""

import json
import os
import re
import signal
import sys

import pytest
import torch

from support import launch
from support.network import network
from support.slurm import slurm

pytestmark = pytest.mark.full

EXAMPLE = launch.ROOT / "examples/trainer_lora.py"
STEPS, BATCH = 12, 6
TEXT = " ".join(f"Rank {n} sends {n * n} gradients to rank {n + 1}." for n in range(100))


def arguments(folder, ranks):
    folder.mkdir(exist_ok=True)
    (folder / "text.txt").write_text(TEXT)
    sizes = "--steps", STEPS, "--save-steps", 3, "--length", 8, "--batch-size", BATCH // ranks
    return folder / "text.txt", "--output", folder / "run", *sizes


def result_in(folder):
    from safetensors.torch import load_file

    loss = json.loads((folder / "run/eval_results.json").read_text())["eval_loss"]
    return loss, load_file(folder / "run/adapter_model.safetensors")


@pytest.fixture(scope="module")
def assert_as_one_process(tmp_path_factory):
    alone = tmp_path_factory.mktemp("alone")
    launch.succeed([sys.executable, EXAMPLE, *arguments(alone, 1)])
    loss, weights = result_in(alone)
    assert all(one.abs().max() > 3e-3 for one in weights.values())  # half of them start at 0

    def check(folder, output):
        assert "Roundel carries the traffic" in output, output
        # Adam magnifies the rounding of a gradient that is nearly 0.
        torch.testing.assert_close(result_in(folder), (loss, weights), rtol=0, atol=1e-4)

    return check


def wait_for_second_checkpoint(folder):
    launch.wait_until((folder / "run/checkpoint-6").exists, launch.TIMEOUT)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_job_whose_rank_is_killed_in_a_save_resumes(ranks, tmp_path, assert_as_one_process):
    flags = "-np", ranks, "--max-restarts", 1, "--report", "run.html"
    command = launch.ROUNDEL, "run", *flags, sys.executable, EXAMPLE, *arguments(tmp_path, ranks)
    job = launch.start(command, cwd=tmp_path)
    wait_for_second_checkpoint(tmp_path)
    os.kill(launch.family_of(job.pid)[2], signal.SIGKILL)  # the first supervisor's rank
    finished = launch.finish(job)
    assert finished.returncode == 0, finished.stdout
    assert_as_one_process(tmp_path, finished.stdout)
    assert re.search("restart", finished.stdout)
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["steps"] in (STEPS - 3 - 3, STEPS - 6 - 3)  # since a checkpoint, less the warm-up
    assert all(rank["step"]["compute"] > 0 for rank in report["summary"])


def test_a_slurm_job_that_is_warned_is_requeued_and_resumes(tmp_path, assert_as_one_process):
    with network(tmp_path, 1) as hosts, slurm(hosts) as cluster:
        log = tmp_path / "log"
        smaller = "--nodes=1", "--gpus-per-node=2", "--cpus-per-task=2", f"--output={log}"
        script = "examples/batch/slurm_trainer.sh", *arguments(tmp_path, 2)
        offline = "--export=ALL,HF_HUB_OFFLINE=1"  # the host has no way out
        job = cluster.run("sbatch", "--parsable", offline, *smaller, *script).stdout.strip()
        wait_for_second_checkpoint(tmp_path)
        cluster.warn_and_see_to_end(job)
    assert_as_one_process(tmp_path, log.read_text())
    assert log.read_text().count("Roundel carries") == 2
