"""Ranks that wait for each other, are late, freeze or are cut off."""

import re
import signal
import sys
import time
from pathlib import Path

import pytest

from support import launch

SCENARIOS = Path(__file__).with_name("scenarios.py")
HASTY = {"ROUNDEL_DEADLOCK_SECONDS": 1, "ROUNDEL_UNRESPONSIVE_SECONDS": 3}


def line_of(comment):
    lines = SCENARIOS.read_text().splitlines()
    return next(f"scenarios.py:{n}" for n, line in enumerate(lines, 1) if line.endswith(comment))


def start_looping(place, tmp_path):
    launcher = place.start(SCENARIOS, "loops", tmp_path / "stop", **HASTY)
    for _ in range(3):
        while not launcher.stdout.readline().endswith("ready\n"):
            assert launcher.poll() is None
    return launcher


def test_a_deadlock_raises_on_every_rank_with_a_table(place):
    finished = place.run(SCENARIOS, "logs_on_rank_0", **HASTY)
    assert finished.returncode == 1
    assert len(launch.by_rank(finished.stdout)) == 3
    for lines in launch.by_rank(finished.stdout):
        assert "failed: deadlock: ranks 0-2 wait for each other" in lines[-5], finished.stdout
        assert [re.split(r"  +", line.strip()) for line in lines[-3:-1]] == [
            ["rank 0", "allreduce 'loss'", line_of("the lone call"), "ranks 1-2"],
            ["ranks 1-2", "unnamed barrier #1", line_of("the barrier"), "rank 0"],
        ]
        assert f"is under `if hvd.rank() == 0` ({line_of('the condition')})" in lines[-1]
    assert finished.stdout.splitlines()[-2].startswith("roundel: Likely cause")


def test_a_late_rank_is_named_and_the_job_goes_on(place):
    finished = place.run(SCENARIOS, "is_late", 5, HOROVOD_STALL_CHECK_TIME_SECONDS=2, **HASTY)
    assert finished.returncode == 0, finished.stdout
    assert finished.stdout.count("] sum 3\n") == 3
    assert "warning: rank 1 is late" in finished.stdout
    assert "] Missing ranks:\n[0] 1: [allreduce 'loss']\n" in finished.stdout
    assert "not responding" not in finished.stdout


def test_a_late_rank_ends_the_job_if_there_is_a_limit(place):
    flags = "--stall-check-shutdown-time-seconds", 1
    finished = place.run(SCENARIOS, "is_late", 600, flags=flags)
    assert finished.returncode == 1
    assert finished.stdout.count("allreduce 'loss' failed: rank 1 is late") == 2
    assert re.search(
        f"rank 1 on {place.host_of(1)} was later than the stall limit$", finished.stdout
    )


def test_the_stall_check_can_be_turned_off(one_host):
    flags = "--no-stall-check", "--stall-check-warning-time-seconds", 1
    finished = one_host.run(
        SCENARIOS, "is_late", 3, flags=flags, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=1
    )
    assert (finished.returncode, launch.by_rank(finished.stdout)) == (0, [["sum 3"]] * 3)


def test_a_frozen_rank_is_not_responding(place):
    finished = place.run(SCENARIOS, "freezes", **HASTY)
    assert finished.returncode == 1
    assert finished.stdout.count("allreduce 'loss' failed: rank 1 is not responding") == 2
    assert (
        "[1] roundel: a signal has stopped this rank; send it SIGCONT to resume it\n"
        in finished.stdout
    )
    assert re.search(f"roundel: rank 1 on {place.host_of(1)} was not responding$", finished.stdout)


def test_a_host_that_is_cut_off_is_not_responding(three_hosts, tmp_path):
    launcher = start_looping(three_hosts, tmp_path)
    with three_hosts.hosts.cut_off("host1"):
        finished = launch.finish(launcher)
    assert finished.returncode == 1
    assert finished.stdout.count("failed: rank 1 is not responding") == 2, finished.stdout
    assert finished.stdout.endswith("roundel: rank 1 on host1 was not responding\n")


def test_a_cut_that_rank_0_cannot_see_is_found_too(three_hosts, tmp_path):
    launcher = start_looping(three_hosts, tmp_path)
    with three_hosts.hosts.cut_between("host1", "host2"):
        finished = launch.finish(launcher)
    assert finished.returncode == 1
    found = "rank 1 is not responding: rank 2 has|rank 2 is not responding: rank 1 has"
    assert re.search(found, finished.stdout), finished.stdout


def test_a_job_that_is_suspended_as_a_whole_is_no_fault(one_host, tmp_path):
    launcher = start_looping(one_host, tmp_path)
    launcher.send_signal(signal.SIGTSTP)
    time.sleep(5)
    launcher.send_signal(signal.SIGCONT)
    time.sleep(1)
    (tmp_path / "stop").touch()
    finished = launch.finish(launcher)
    assert (finished.returncode, finished.stdout) == (0, "")


@pytest.mark.parametrize("seconds", [10, pytest.param(600, marks=pytest.mark.full)])
def test_eight_ranks_under_load_raise_no_false_alarm(seconds):
    command = [launch.ROUNDEL, "run", "-np", 8, sys.executable, SCENARIOS, "is_under_load"]
    output = launch.succeed([*command, seconds, 2], HASTY, timeout=seconds + launch.TIMEOUT)
    assert re.fullmatch(r"(\[\d\] 0 wrong in \d+ generations\n){8}", output), output
