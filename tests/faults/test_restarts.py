"""The launcher starts new worlds, and they resume from the last commit."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

import roundel
from support import launch
from support.launch import ROUNDEL

COUNTING = Path(__file__).with_name("counting.py")
DIES_ONCE = "if (rank, step, restarts) == (1, 6, 0): os.kill(os.getpid(), 9)"


class ElasticJob:
    """On namespace hosts that a script lists. It goes on until finish()."""

    def __init__(self, hosts, folder, listed, *flags, **variables):
        self._folder, self._output = folder, ""
        self.list_hosts(listed)
        (folder / "hold").touch()
        flags += "--host-discovery-script", f"cat {folder}/hosts", "--state-dir", folder / "state"
        command = hosts.on("host0", ROUNDEL, "run", *flags, sys.executable, COUNTING, folder, 4)
        self.launcher = launch.start(
            ["timeout", launch.TIMEOUT, *command], hosts.environment(**variables)
        )

    def list_hosts(self, text):
        (self._folder / "new").write_text(text.replace(" ", "\n"))
        (self._folder / "new").rename(self._folder / "hosts")

    def wait_for(self, pattern):
        while not (match := re.search(pattern, line := self.launcher.stdout.readline())):
            assert line, self._output
            self._output += line
        self._output += line
        return match

    def finish(self):
        (self._folder / "hold").unlink()
        self._output += self.launcher.stdout.read()
        return self.launcher.wait(), self._output


def test_a_failed_job_resumes_from_its_last_commit(place, tmp_path):
    flags = "--max-restarts", 2, "--output-filename", tmp_path / "logs"
    finished = place.run(COUNTING, tmp_path, 10, DIES_ONCE, flags=flags, TMPDIR=tmp_path)
    assert finished.returncode == 0, finished.stdout
    assert "was ended by SIGKILL" in finished.stdout
    assert (
        f"roundel: restart 1: 3 ranks on {'3 hosts' if place.hosts else '1 host'}"
        in finished.stdout
    )
    log = re.sub(", process.*", "", (tmp_path / "logs/rank.2/stdout").read_text())
    assert log == "from step 0 on 3 ranks\nreset\nfrom step 4 on 3 ranks\ndone at step 10\n"
    assert not [*tmp_path.glob("roundel-*"), *launch.ROOT.glob(".roundel-*")]


def test_the_work_of_a_job_that_keeps_failing_is_kept(one_host, tmp_path):
    fault = "if (rank, step) == (2, 5): raise KeyError('again')"
    finished = one_host.run(
        COUNTING, tmp_path, 9, fault, flags=["--max-restarts", 1], TMPDIR=tmp_path
    )
    assert finished.returncode == 1
    *_, failure, refusal, advice = finished.stdout.splitlines()
    assert failure.endswith("exited with status 1: KeyError: 'again'")
    assert refusal.endswith("it has had the 1 restart that --max-restarts allows")
    flags = advice.partition("to resume from the last commit, add: ")[2].split()

    newest = max(Path(flags[1]).glob("*.zip"))
    newest.write_bytes(newest.read_bytes()[:-40])
    finished = one_host.run(COUNTING, tmp_path, 9, flags=flags)
    assert finished.returncode == 0, finished.stdout
    assert finished.stdout.count(f"{newest} is damaged") == 1
    assert finished.stdout.count("from step 2 on 3 ranks") == 3


def test_a_job_that_is_cancelled_is_not_started_again(one_host, tmp_path):
    flags = "--max-restarts", 9, "--state-dir", tmp_path
    for sent in signal.SIGTERM, signal.SIGUSR1:
        launcher = one_host.start(COUNTING, tmp_path, 10**9, flags=flags)
        while "from step" not in launcher.stdout.readline():
            assert launcher.poll() is None
        launcher.send_signal(sent)
        finished = launch.finish(launcher)
        assert finished.returncode == 128 + sent
        assert "restart 1" not in finished.stdout


def test_a_warning_to_the_ranks_alone_keeps_the_commits_and_the_status(one_host, tmp_path):
    # Another thread takes the signal, so it may not have been heard when kill() returns.
    fault = """if step == 3:
        preemption = hvd.Preemption()
        os.kill(os.getpid(), 10)
        while not preemption.requested():
            time.sleep(0.01)
        sys.exit({})"""
    for status in 0, 99:
        arguments = COUNTING, tmp_path, 9, fault.format(status)
        finished = one_host.run(*arguments, flags=["--max-restarts", 1], TMPDIR=tmp_path)
        assert (finished.returncode, finished.stdout.count("from step")) == (status, 3)
        assert "to resume from the last commit" in finished.stdout


def test_a_program_that_can_never_work_is_not_tried_for_ever(tmp_path):
    flags = "--min-np", 1, "-H", "localhost:2", "--blacklist-cooldown-range", 1, 1
    finished = launch.run(
        [ROUNDEL, "run", *flags, "false"], {"ROUNDEL_STATE_DIR": tmp_path / "new"}
    )
    assert (finished.returncode, finished.stdout.count("exited with status 1")) == (1, 2)
    assert "failed twice with no commit in between" in finished.stdout
    assert (tmp_path / "new").is_dir()


def test_a_job_follows_its_hosts_and_repeats_no_step(hosts, tmp_path):
    flags = "-np", 2, "--min-np", 2, "--max-np", 4, "--slots-per-host", 2
    job = ElasticJob(hosts, tmp_path, "host1", *flags, CATCHES_EXIT=1)
    job.wait_for("from step 0 on 2 ranks")
    job.list_hosts("host0:1 host1 host2")
    job.wait_for("restart 1: 4 ranks on 3 hosts")
    job.wait_for(r"from step [1-9]\d* on 4 ranks")
    job.list_hosts("host0:1 bad:host")
    job.wait_for("output:2: slots must be a number.* The job keeps using the last list of hosts")
    job.list_hosts("host0:1")
    job.wait_for("the job needs 2 slots, and its hosts have 1; waiting")
    job.list_hosts("host0:1 host2")
    job.wait_for("restart 2: 3 ranks on 2 hosts")
    status, output = job.finish()
    assert status == 0, output
    assert output.count("done at step") == 3
    assert "status" not in output


def test_a_job_goes_on_without_hosts_that_fail_in_each_way(hosts, tmp_path):
    listed = "host0:1 host1:1 host9:1 host2:1"
    job = ElasticJob(hosts, tmp_path, listed, "--min-np", 1, ROUNDEL_UNRESPONSIVE_SECONDS=3)
    job.wait_for("host9 is left out")
    os.kill(int(job.wait_for(r"\[2\] from step 0 on 3 ranks, process (\d+)")[1]), signal.SIGKILL)
    job.wait_for("host2 is left out")
    job.wait_for(r"\[1\] from step \d+ on 2 ranks")
    with hosts.cut_off("host1"):
        job.wait_for("rank 1 on host1 was not responding")
        job.wait_for("restart 2: 1 rank on 1 host")
        status, output = job.finish()
    assert status == 0, output
    assert output.count("done at step") == 1


@pytest.mark.full
def test_a_host_is_left_out_if_its_rank_is_silent_though_its_supervisor_is_not(hosts, tmp_path):
    flags = "--min-np", 1, "--max-restarts", 5
    job = ElasticJob(hosts, tmp_path, "host0:1 host1:1", *flags, ROUNDEL_UNRESPONSIVE_SECONDS=3)
    os.kill(int(job.wait_for(r"\[1\] from step 0 on 2 ranks, process (\d+)")[1]), signal.SIGSTOP)
    job.wait_for("rank 1 on host1 was not responding")
    assert job.wait_for("restart 1: (.*)")[1] == "1 rank on 1 host"
    status, output = job.finish()
    assert (status, output.count("done at step")) == (0, 1), output


def test_the_reset_limit_and_the_elastic_timeout_end_a_job(hosts, tmp_path):
    for flag, message in [
        ("--reset-limit", "it has had the 0 restarts that --reset-limit allows"),
        (
            "--elastic-timeout",
            "needs 2 slots, and its hosts have 0 at the end of --elastic-timeout",
        ),
    ]:
        job = ElasticJob(hosts, tmp_path, "host0:2", flag, 0)
        job.wait_for("from step")
        job.list_hosts("")
        job.wait_for(message)
        assert job.finish()[0] != 0


def test_a_state_folder_that_a_host_cannot_see_is_refused_at_the_start(three_hosts):
    flags = "--min-np", 1, "--state-dir", "/dev/shm/state"  # each host has its own
    finished = three_hosts.run("-c", "print('started')", flags=flags)
    assert finished.returncode == 1
    assert re.search("host[12] cannot see or write the state folder", finished.stdout)
    assert not launch.by_rank(finished.stdout)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--state-dir /proc/state", "cannot keep the job's state in /proc/state"),
        ("-H localhost:2 --min-np 3", "the job needs 3 slots, and its hosts have 2"),
    ],
)
def test_bad_flags_start_nothing(flags, message):
    finished = launch.run([ROUNDEL, "run", *flags.split(), "echo", "started"])
    assert (finished.returncode, launch.by_rank(finished.stdout)) == (2, [])
    assert message in finished.stdout


def test_a_function_is_restarted_too():
    def attempt():
        assert os.environ["ROUNDEL_RESTART_COUNT"] == "1"
        return int(os.environ["RANK"])

    assert roundel.run(attempt, num_proc=2, flags=["--max-restarts", 1]) == [0, 1]


def test_a_bad_elastic_timeout_in_the_environment_is_named():
    command = [ROUNDEL, "run", "--min-np", 1, "echo", "started"]
    finished = launch.run(command, {"HOROVOD_ELASTIC_TIMEOUT": "10m"})
    assert finished.returncode == 2
    assert "HOROVOD_ELASTIC_TIMEOUT is '10m'" in finished.stdout
