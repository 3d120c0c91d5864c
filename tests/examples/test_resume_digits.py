"""The batch scripts that put a pre-empted job back in the queue."""

import contextlib
import os
import re
import signal

import pytest
import torch

from support import launch
from support.network import network
from support.slurm import slurm

EPOCHS = 30


def assert_stopped_and_resumed(log):
    epoch, path = re.search(r"stopping in epoch (\d+); saved (\S+)", log).groups()
    assert f"resuming in epoch {epoch} from {path}\n" in log
    assert float(re.search(r"test accuracy: ([\d.]+)% on 2 rank", log)[1]) >= 95
    log = re.sub(".*DUE TO JOB REQUEUE.*", "", log)  # which Slurm calls an error
    assert not re.search("error|warning|status", log, re.IGNORECASE), log


@pytest.mark.full
def test_a_slurm_job_saves_requeues_itself_and_goes_on(tmp_path):
    with network(tmp_path, 1) as hosts, slurm(hosts) as cluster:
        log, folder = tmp_path / "log", tmp_path / "run"
        smaller = "--nodes=1", "--gpus-per-node=2", "--cpus-per-task=2", f"--output={log}"
        script = "examples/batch/slurm_requeue.sh", "--epochs", EPOCHS, "--checkpoints", folder
        job = cluster.run("sbatch", "--parsable", *smaller, *script).stdout.strip()
        launch.wait_until(lambda: any(folder.glob("*.pt")), launch.TIMEOUT)
        cluster.warn_and_see_to_end(job)
    assert_stopped_and_resumed(log.read_text())


@pytest.mark.parametrize("is_compared", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_lsf_job_whose_every_process_is_warned_asks_to_be_requeued(tmp_path, is_compared):
    job = {"LSB_JOBID": 1, "LSB_MCPU_HOSTS": "localhost 2", "CUDA_VISIBLE_DEVICES": "0,1"}

    def start(folder):
        script = "examples/batch/lsf_requeue.sh", "--epochs", EPOCHS, "--checkpoints", folder
        return launch.start(script, job, cwd=launch.ROOT)

    first = start(tmp_path / "run")
    launch.wait_until(lambda: any(tmp_path.glob("run/*.pt")), launch.TIMEOUT)
    for process in launch.family_of(first.pid):
        with contextlib.suppress(ProcessLookupError):  # it has obeyed a warning passed on to it
            os.kill(process, signal.SIGUSR2)
    stopped = launch.finish(first)
    assert stopped.returncode == 99
    assert re.search(r"stopping in epoch \d+; saved \S+\n$", stopped.stdout), stopped.stdout
    if not is_compared:
        return
    resumed, undisturbed = (launch.finish(start(tmp_path / name)) for name in ("run", "other"))
    assert resumed.returncode == undisturbed.returncode == 0
    assert_stopped_and_resumed(stopped.stdout + resumed.stdout)
    ours, expected = (torch.load(max(tmp_path.glob(f"{name}/*.pt"))) for name in ("run", "other"))
    torch.testing.assert_close(ours["model"], expected["model"], rtol=0, atol=0)
