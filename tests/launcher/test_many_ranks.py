"""Jobs with more ranks than the launcher may have open files."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from support import launch
from support.guarantees import assert_guarantees
from support.launch import ROUNDEL

RANKS_ON_HOST = 6


def limited_to(open_files, flag="-n"):
    """A prefix for a command. By default it sets both the soft limit and the hard one."""
    return "sh", "-c", f'ulimit {flag} {open_files}; exec "$@"', "sh"


@contextlib.contextmanager
def stand_in_job(folder, ranks, open_files, *flags, **variables):
    """Gives the running launcher of a job whose supervisors stand_in_mpirun.py plays."""
    script = Path(__file__).with_name("stand_in_mpirun.py")
    launch.write_program(folder / "mpirun", f'exec {sys.executable} -S {script} "$@"')
    variables["PATH"] = launch.with_first_on_path(folder)
    variables["STAND_IN_VERSION"] = launch.succeed([ROUNDEL, "--version"]).split()[-1]
    hosts = f"n[0-{ranks // RANKS_ON_HOST - 1}]:{RANKS_ON_HOST}"
    command = ROUNDEL, "run", "-H", hosts, "--start-timeout", 60, *flags, "true"
    with launch.start([*limited_to(open_files), *command], variables) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def next_line_of_each(launcher, ranks):
    output = "".join(launcher.stdout.readline() for _ in range(ranks))
    lines = launch.by_rank(output)
    assert [len(own) for own in lines] == [1] * ranks, output[-2000:]
    return [line for (line,) in lines]


def relays_of(launcher):
    family = launch.family_of(launcher.pid)
    return [one for one in family if Path(f"/proc/{one}/comm").read_text() == "roundel-relay\n"]


def cost_of(processes):
    """Their CPU time and peak memory so far, which docs/performance.md quotes from `pytest -s`."""
    folders = [Path(f"/proc/{process}") for process in processes]
    nanoseconds = sum(int((one / "schedstat").read_text().split()[0]) for one in folders)
    kibibytes = sum(
        int((one / "status").read_text().split("VmHWM:")[1].split()[0]) for one in folders
    )
    return f"{nanoseconds / 1e9:.1f} s of CPU, {kibibytes >> 10} MiB"


def has_ended(process):
    try:
        return "zombie" in Path(f"/proc/{process}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize(
    ("ranks", "open_files"), [(204, 64), pytest.param(27_600, 1024, marks=pytest.mark.full)]
)
def test_all_start_and_get_a_signal_and_one_failure_ends_them(tmp_path, ranks, open_files):
    failing = ranks - 10
    logs = "--output-filename", tmp_path / "logs"
    with stand_in_job(tmp_path, ranks, open_files, *logs, STAND_IN_FAILING=failing) as launcher:
        hosts = [f"host {rank // RANKS_ON_HOST}" for rank in range(ranks)]
        assert next_line_of_each(launcher, ranks) == hosts
        launcher.send_signal(signal.SIGUSR1)
        assert next_line_of_each(launcher, ranks) == ["SIGUSR1"] * ranks
        print(f"{ranks} ranks. The launcher:", cost_of([launcher.pid]))
        print(f"{len(relays_of(launcher))} relays:", cost_of(relays_of(launcher)))
        launcher.send_signal(signal.SIGUSR2)
        finished = launch.finish(launcher)
    assert finished.returncode == 7
    ends = ["out of luck" if rank == failing else "wound down" for rank in range(ranks)]
    assert launch.by_rank(finished.stdout) == [[end] for end in ends]
    assert finished.stdout.endswith(
        f"rank {failing} on n{failing // RANKS_ON_HOST} exited with status 7\n"
    )
    for rank, folder in zip(range(ranks), sorted((tmp_path / "logs").iterdir()), strict=True):
        text = (folder / "stdout").read_text() + (folder / "stderr").read_text()
        assert text == f"{hosts[rank]}\nSIGUSR1\n{ends[rank]}\n"


def test_output_that_has_filled_the_relays_arrives_whole_and_in_order(tmp_path):
    with stand_in_job(tmp_path, 42, 64, STAND_IN_LINES=100) as launcher:
        output = launcher.stdout.readline()
        # As from a scheduler, which signals every process.
        for process in relays_of(launcher):
            os.kill(process, signal.SIGTERM)
        launcher.send_signal(signal.SIGUSR1)
        output += "".join(launcher.stdout.readline() for _ in range(42 * 102 - 1))
        launcher.terminate()
        assert next_line_of_each(launcher, 42) == ["SIGTERM"] * 42
        assert launch.finish(launcher).returncode == 0
    expected = [*(f"{line} {'x' * 1000}" for line in range(100)), "SIGUSR1"]
    assert [lines[1:] for lines in launch.by_rank(output)] == [expected] * 42


def test_a_killed_launcher_leaves_no_relay_and_no_connection(tmp_path):
    with stand_in_job(tmp_path, 42, 64) as launcher:
        next_line_of_each(launcher, 42)
        assert len(relays_of(launcher)) > 1
        family = launch.family_of(launcher.pid)
        launcher.kill()
    launch.wait_until(lambda: all(map(has_ended, family)))


def test_a_killed_relay_is_named_and_ends_the_job(tmp_path):
    with stand_in_job(tmp_path, 42, 64) as launcher:
        next_line_of_each(launcher, 42)
        relay = relays_of(launcher)[0]
        os.kill(relay, signal.SIGKILL)
        finished = launch.finish(launcher)
    assert finished.returncode == 1
    cut_off = re.search(rf"connections of (\d+) ranks \(pid {relay}\) was killed", finished.stdout)
    assert finished.stdout.count("wound down") == 42 - int(cut_off[1])


def test_a_limit_that_is_too_low_even_for_relays_is_named(tmp_path):
    with stand_in_job(tmp_path, 6000, 64) as launcher:
        finished = launch.finish(launcher)
    assert finished.returncode == 1
    assert "`ulimit -Hn` is 64, which is too few open files for 6000 ranks" in finished.stdout


@pytest.mark.full
def test_a_sweep_raises_the_soft_limit_for_its_workers_and_their_logs(tmp_path):
    all_at_once = "touch started.{n}; until [ $(ls started.* | wc -l) = 40 ]; do sleep 0.5; done"
    values = ",".join(map(str, range(40)))
    sweep = ROUNDEL, "sweep", "--no-mpi", "--slots-per-host", 40, "--vary", f"n={values}"
    command = *limited_to(64, "-Sn"), *sweep, "sh", "-c", all_at_once
    assert "40 of 40 trials finished" in launch.succeed(command, timeout=60, cwd=tmp_path)


@pytest.mark.full
def test_the_guarantees_hold_for_real_supervisors_behind_relays():
    def run(*arguments, **variables):
        command = *limited_to(32), ROUNDEL, "run", "--no-mpi", "-np", 8, *arguments
        return launch.run(command, launch.unaided(**variables), cwd=launch.ROOT)

    assert_guarantees(run, [8])
