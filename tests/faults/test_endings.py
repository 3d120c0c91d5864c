"""Ranks and their children that end."""

import re
import sys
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


def test_so_it_does_if_the_others_have_returned_or_have_a_log_open(one_host, tmp_path):
    finished = one_host.run(SCENARIOS, "raises_after_rank_2_has_returned", tmp_path)
    assert_ended_in_time(finished)
    assert finished.stdout.endswith("exited with status 1: KeyError: 'the cause'\n")


@pytest.mark.parametrize(
    ("scenario", "status", "error"),
    [
        ("exits_with_a_thread", 3, "SystemExit: 3"),
        pytest.param("raises_with_a_thread", 1, "KeyError: 'the cause'", marks=pytest.mark.full),
    ],
)
def test_a_thread_that_outlasts_the_grace_period_is_named(one_host, scenario, status, error):
    finished = one_host.run(SCENARIOS, scenario, flags=["--grace-period", 2])
    assert_ended_in_time(finished)
    assert finished.returncode == status
    assert finished.stdout.endswith(f"exited with status {status}: {error}\n")
    cut = "the grace period of 2 s is over, which cuts short the thread 'endless'"
    assert re.search(rf"^\[1\] .*{cut}", finished.stdout, re.MULTILINE), finished.stdout
    assert re.search(f"^roundel: rank 2 on .* {cut}", finished.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    "scenario",
    [
        "raises_while_threads_save",
        "raises_while_others_save_unseen",
        "raises_and_all_save_on_their_way_out",
    ],
)
@pytest.mark.parametrize(
    "place",
    ["--no-mpi", *(pytest.param(one, marks=pytest.mark.full) for one in ("--mpi", "three_hosts"))],
    indirect=True,
)
def test_work_under_way_is_finished_on_every_rank(place, scenario, tmp_path):
    finished = place.run(SCENARIOS, scenario, tmp_path, ROUNDEL_GRACE_SECONDS=3600)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"] * 3, finished.stdout
    last_line = f"rank 1 on {place.host_of(1)} exited with status 1: KeyError: 'the cause'$"
    assert re.search(last_line, finished.stdout), finished.stdout


def test_a_rank_that_leaves_quietly_does_not_cut_the_others_work_short(one_host, tmp_path):
    finished = one_host.run(SCENARIOS, "is_killed_while_rank_2_saves", tmp_path)
    assert (finished.returncode, (tmp_path / "2").read_text()) == (137, "whole")


ENDLESS_THREAD = "threading.Thread(target=time.sleep, args=[600]).start()"
ENDLESS_CHILD = "multiprocessing.Process(target=time.sleep, args=[600]).start()"


@pytest.mark.parametrize(
    ("holder", "ending"),
    [
        (ENDLESS_THREAD, "raise SystemExit(3)"),
        (ENDLESS_CHILD, "try: sys.exit(3)\nfinally: print()"),
        pytest.param(ENDLESS_THREAD, "exit(3)", marks=pytest.mark.full),
        pytest.param(ENDLESS_THREAD, "sys.exit('no data')", marks=pytest.mark.full),
        pytest.param(ENDLESS_THREAD, "raise SystemExit(3, 4)", marks=pytest.mark.full),
    ],
)
def test_every_exit_ends_the_job_with_the_status_that_python_gives_it(holder, ending):
    imports = "import multiprocessing, sys, threading, time"
    expected = launch.run([sys.executable, "-c", f"{imports}\n{ending}"]).returncode
    source = f"{imports}, roundel.numpy as hvd\nhvd.init()\n{holder}\n{ending}"
    command = launch.ROUNDEL, "run", "-np", 2, "--grace-period", 1, sys.executable, "-c", source
    assert launch.run(command, timeout=60).returncode == expected != 0


def test_a_lone_rank_waits_for_its_threads_as_python_does_and_says_so():
    source = """if 1:
        import threading, time, roundel.numpy as hvd
        hvd.init()
        assert threading.active_count() == 1  # a program may wait for all that it finds
        threading.Thread(target=lambda: (time.sleep(1), print("saved")), name="saver").start()
        raise SystemExit(3)
    """
    command = launch.ROUNDEL, "run", "-np", 1, "--grace-period", 0, sys.executable, "-c", source
    finished = launch.run(command)
    assert finished.returncode == 3, finished.stdout
    assert "until the thread 'saver' has finished\n[0] saved\n" in finished.stdout


def test_under_plain_mpirun_the_others_do_not_end_a_failing_ranks_work(tmp_path):
    finished = launch.run(launch.python_on(2, SCENARIOS, "raises_with_a_saver", tmp_path))
    assert (finished.returncode, (tmp_path / "1").read_text()) == (1, "whole")


def test_a_warning_that_comes_as_python_ends_does_not_kill_the_rank():
    source = """if 1:
        import os, time
        from roundel._recovery.preemption import Preemption
        class Late:
            def __del__(self, kill=os.kill, own=os.getpid(), sleep=time.sleep):
                kill(own, 10)
                sleep(0.1)
        Preemption()
        late = Late()
    """
    launch.succeed([sys.executable, "-c", source])


def test_threads_that_go_on_are_left_to_finish(one_host):
    finished = one_host.run(SCENARIOS, "goes_on_in_threads", ROUNDEL_DEADLOCK_SECONDS=1)
    assert (finished.returncode, launch.by_rank(finished.stdout)) == (0, [["done"]] * 3)


def test_so_it_does_under_plain_mpirun():
    finished = launch.run(
        launch.python_on(3, SCENARIOS, "raises_with_a_thread"), {"ROUNDEL_GRACE_SECONDS": 2}
    )
    assert_ended_in_time(finished)
    assert finished.returncode == 1
    assert "rank 1 has failed with KeyError: 'the cause'" in finished.stdout
    assert "cuts short the thread 'endless'" in finished.stdout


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
