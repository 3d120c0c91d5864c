"""Ranks and their children that end."""

import re
import time
from pathlib import Path

import pytest

from support import launch

SCENARIOS = Path(__file__).with_name("scenarios.py")


def assert_ended_in_time(finished):
    assert time.time() - float(re.search(r"fault at ([\d.]+)", finished.stdout)[1]) < 5


@pytest.mark.parametrize(
    ("scenario", "status", "last_lines"),
    [
        ("raises", 1, "rank 1 on {} exited with status 1: KeyError: 'the cause'"),
        ("exits", 3, "error: no such data set\nroundel: rank 1 on {} exited with status 3"),
        ("is_killed", 137, "rank 1 on {} was ended by SIGKILL, as happens when .* out of memory"),
    ],
)
def test_a_rank_that_fails_ends_the_job_within_five_seconds(place, scenario, status, last_lines):
    finished = place.run(SCENARIOS, scenario)
    assert_ended_in_time(finished)
    assert finished.returncode == status
    assert re.search(last_lines.format(place.host_of(1)) + "$", finished.stdout), finished.stdout


def test_so_it_does_if_a_thread_would_outlive_its_exit(one_host):
    finished = one_host.run(SCENARIOS, "exits_with_a_thread")
    assert_ended_in_time(finished)
    assert finished.returncode == 3
    assert finished.stdout.endswith("exited with status 3: SystemExit: 3\n")


def test_threads_that_go_on_are_left_to_finish(one_host):
    finished = one_host.run(SCENARIOS, "goes_on_in_threads", ROUNDEL_DEADLOCK_SECONDS=1)
    assert (finished.returncode, launch.by_rank(finished.stdout)) == (0, [["done"]] * 3)


def test_so_it_does_under_plain_mpirun():
    finished = launch.run(launch.python_on(3, SCENARIOS, "raises"))
    assert_ended_in_time(finished)
    assert finished.returncode == 1
    assert "rank 1 has failed with KeyError: 'the cause'" in finished.stdout


def test_a_rank_that_returns_fails_only_what_needs_it(place):
    limits = {f"ROUNDEL_{name}_SECONDS": 1 for name in ("DEADLOCK", "STALL_SHUTDOWN_TIME")}
    finished = place.run(SCENARIOS, "returns", ROUNDEL_UNRESPONSIVE_SECONDS=2, **limits)
    assert finished.returncode == 0, finished.stdout
    first, second = launch.by_rank(finished.stdout)
    assert first == [*second, "saved"]
    assert second[0].startswith("allreduce 'loss' failed: rank 2 has shut down or exited")
    assert second[1:] == ["sum 2"]


def test_children_cannot_communicate_and_their_end_disturbs_nothing(place):
    finished = place.run(SCENARIOS, "forks")
    assert finished.returncode == 0, finished.stdout
    assert finished.stdout.count("child: this process is a fork of a rank") == 6
    assert finished.stdout.count("child: Roundel has not been initialised") == 3
    assert finished.stdout.count("] sum 3\n") == 3
