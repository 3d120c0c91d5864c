"""`roundel run` on this host, with the real mpirun."""

import os
import pty
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import launch
from support.guarantees import assert_guarantees
from support.launch import ROUNDEL


def run(*arguments, **variables):
    return launch.run([ROUNDEL, "run", *arguments], launch.unaided(**variables), cwd=launch.ROOT)


def shell_lines(script, *flags, **variables):
    finished = run(*flags, "sh", "-c", script, **variables)
    assert finished.returncode == 0, finished.stdout
    return [line for lines in launch.by_rank(finished.stdout) for line in lines]


def start_two_ranks(script, *flags, **options):
    """Each prints one line when it is ready. Returns the launcher and those lines."""
    command = [ROUNDEL, "run", "-np", 2, *flags, "sh", "-c", script]
    launcher = launch.start(command, launch.unaided(), **options)
    lines = launcher.stdout.readline() + launcher.stdout.readline()
    return launcher, [line for (line,) in launch.by_rank(lines)]


def state_of(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def parent_of(process):
    return int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])


def test_the_guarantees_hold_with_more_ranks_than_cores():
    ranks = len(os.sched_getaffinity(0)) + 1
    assert_guarantees(lambda *words, **more: run("-np", ranks, *words, **more), [ranks])


def test_with_no_flags_each_gpu_gets_a_rank(tmp_path):
    show = "echo $WORLD_SIZE $CUDA_VISIBLE_DEVICES"
    assert (
        shell_lines(show, CUDA_VISIBLE_DEVICES="GPU-a,GPU-b,GPU-c") == ["3 GPU-a,GPU-b,GPU-c"] * 3
    )
    chosen = shell_lines(show, "--gpus", "0,2", CUDA_VISIBLE_DEVICES="GPU-a,GPU-b,GPU-c")
    assert chosen == ["2 GPU-a,GPU-c"] * 2
    nodes = Path("/sys/devices/system/node/has_cpu").read_text()
    output = run("true", CUDA_VISIBLE_DEVICES="").stdout
    assert "one for each NUMA node, since no GPU is visible" in output
    assert nodes != "0\n" or output.startswith("roundel: 1 rank:")
    if not Path("/dev/nvidiactl").exists():
        launch.write_program(tmp_path / "nvidia-smi", "echo 'GPU 0: A\n  MIG 1g\nGPU 1: B'")
        assert shell_lines(show, PATH=launch.with_first_on_path(tmp_path)) == ["2"] * 2


def test_ranks_share_the_cores_and_the_users_choices_stand():
    cpus = os.sched_getaffinity(0)
    source = "import os; print(os.environ['OMP_NUM_THREADS'], *os.sched_getaffinity(0))"
    show = f'{sys.executable} -Sc "{source}"'
    cores = len(set(re.findall(r"^\d.*", launch.succeed(["lscpu", "-p=CORE"]), re.MULTILINE)))
    (alone,), pair = shell_lines(show, "-np", 1), shell_lines(show, "-np", 2)
    assert [int(word) for word in alone.split()] == [cores, *cpus]
    assert sorted(int(cpu) for line in pair for cpu in line.split()[1:]) == sorted(cpus)
    assert {int(line.split()[0]) for line in pair} == {cores // 2}
    theirs = {"OMP_NUM_THREADS": 5, "MASTER_ADDR": "x", "MASTER_PORT": 99}
    show = "echo $OMP_NUM_THREADS $MASTER_ADDR $MASTER_PORT"
    assert shell_lines(show, "-np", 1, **theirs) == ["5 x 99"]


def test_each_rank_is_pinned_to_the_socket_of_its_gpu():
    launch.need(os.sched_getaffinity(0) >= {0, 1}, "CPUs 0 and 1")
    launch.need(not Path("/proc/driver/nvidia").exists(), "a host with no GPUs of its own")
    # In this topology, CPU 0 is on the socket of GPUs 0 to 3, and CPU 1 on that of GPUs 4 to 7.
    topology = launch.ROOT / "tests/launcher/topologies/two_sockets.xml"
    show = "grep Cpus_allowed_list /proc/self/status | cut -f2"
    on_two_cpus = "taskset", "--cpu-list", "0,1", ROUNDEL, "run"
    for gpus, cpus in ("6,1", [["1"], ["0"]]), ("1,6", [["0"], ["1"]]):
        command = *on_two_cpus, "--gpus", gpus, "sh", "-c", show
        assert (
            launch.by_rank(launch.succeed(command, launch.unaided(HWLOC_XMLFILE=topology))) == cpus
        )


def test_much_output_stays_in_whole_lines_and_in_its_stream(tmp_path):
    source = (
        "import os, sys\n"
        "for i in range(3000): print(i, os.environ['RANK'] * (i % 7 * 1000))\n"
        "print('half a line', end='', file=sys.stderr)"
    )
    command = [
        ROUNDEL,
        "run",
        "-np",
        3,
        "--output-filename",
        tmp_path,
        sys.executable,
        "-Sc",
        source,
    ]
    with (tmp_path / "errors").open("w") as errors:
        output = launch.succeed(command, launch.unaided(), stderr=errors)
    expected = [[f"{i} {str(rank) * (i % 7 * 1000)}" for i in range(3000)] for rank in range(3)]
    assert launch.by_rank(output) == expected
    assert launch.by_rank((tmp_path / "errors").read_text()) == [["half a line"]] * 3
    assert (tmp_path / "rank.2/stdout").read_text().splitlines() == expected[2]
    assert (tmp_path / "rank.1/stderr").read_text() == "half a line"


def test_c_programs_are_heard_at_once_and_rank_0_gets_the_input():
    # sed holds its output back at a pipe, so the answer would never come.
    command = [ROUNDEL, "run", "-np", 2, "-prefix-timestamp", "timeout", 60, "sed", "s/a/b/"]
    launcher = launch.start(command, launch.unaided(), stdin=subprocess.PIPE)
    print("a", file=launcher.stdin, flush=True)
    assert re.fullmatch(r"\d{4}-\d\d-\d\d [\d:]{8} \[0\] b\n", launcher.stdout.readline())
    assert launch.finish(launcher).returncode == 0


def test_at_a_terminal_a_bar_fits_its_line_and_typing_and_ctrl_c_arrive():
    source = """if 1:
        import time, tqdm
        for _ in tqdm.trange(3, mininterval=0): pass
        try:
            print("got", input("name? ")); time.sleep(60)
        except KeyboardInterrupt:
            time.sleep(0.5); print("saved")
    """
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", ROUNDEL, "run", "-np", 1, sys.executable, "-c", source]
    launcher = launch.start(command, launch.unaided(), stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    seen = b""
    for awaited, typed in (b"name? ", b"Ada\n"), (b"got Ada", b"\x03"), (b"saved", b""):
        while awaited not in seen:
            seen += os.read(ours, 4096)
        os.write(ours, typed)
    assert launch.finish(launcher).returncode == 0
    os.close(ours)
    frames = seen.decode().split("\r\n")[0].split("\r")
    assert [frame[:9] for frame in frames[:4]] == [f"[0] {n:3}%|" for n in (0, 33, 67, 100)]
    assert {len(frame) for frame in frames} == {79}  # tqdm leaves the last column free


@pytest.mark.parametrize("name", ["USR1", "USR2", "TERM", "HUP", "INT"])
def test_a_signal_reaches_every_rank_once(name):
    script = f"trap 'echo caught; n=5' {name}; n=600; echo ready"
    launcher, _ = start_two_ranks(f"{script}; while [ $((n -= 1)) != 0 ]; do sleep 0.1; done 2>&-")
    launcher.send_signal(signal.Signals[f"SIG{name}"])
    finished = launch.finish(launcher)
    assert (finished.returncode, launch.by_rank(finished.stdout)) == (0, [["caught"]] * 2)


def test_ctrl_z_stops_the_ranks_and_ctrl_c_ends_the_launcher_as_a_shell_expects():
    launcher, ranks = start_two_ranks("echo $$; exec sleep 60")
    for sent, state in (signal.SIGTSTP, "T"), (signal.SIGCONT, "S"):
        launcher.send_signal(sent)
        everyone = [launcher.pid, *ranks]
        launch.wait_until(lambda: {*map(state_of, everyone)} == {state})  # noqa: B023
    launcher.send_signal(signal.SIGINT)
    assert launch.finish(launcher).returncode == -signal.SIGINT


@pytest.mark.parametrize(
    ("victim", "sent", "status", "last_line"),
    [
        (
            "launcher",
            signal.SIGTERM,
            143,
            "ended by SIGTERM, and the ranks that kept running were killed with SIGKILL",
        ),
        ("launcher", signal.SIGKILL, -9, ""),
        ("rank", signal.SIGUSR1, 138, "rank 1 on .* was ended by SIGUSR1"),
        ("rank", signal.SIGKILL, 137, "rank 1 on .* runs out of memory"),
        ("supervisor", signal.SIGKILL, None, "rank 1 on .* is lost"),
        ("mpirun", signal.SIGKILL, None, "mpirun|the local launcher"),
        ("mpirun", signal.SIGTERM, None, "after the scheduler or MPI had told it to end"),
    ],
)
@pytest.mark.parametrize("starter", ["--mpi", "--no-mpi"])
def test_no_process_is_left_behind(starter, victim, sent, status, last_line):
    script = "setsid sleep 600 >&- 2>&- & echo $$ $!; exec sleep 600"
    # The local launcher only passes SIGTERM on, where mpirun follows it with SIGKILL.
    if (starter, victim, sent) != ("--no-mpi", "mpirun", signal.SIGTERM):
        script = f"trap '' TERM; {script}"
    launcher, lines = start_two_ranks(script, starter, "--grace-period", 0)
    processes = [int(word) for line in lines for word in line.split()]
    line = [processes[2]]
    while line[-1] != launcher.pid:
        line.append(parent_of(line[-1]))
    names = "rank", "supervisor", "task", "mpirun", "launcher"
    os.kill(dict(zip(names, line, strict=True))[victim], sent)
    finished = launch.finish(launcher, timeout=60)
    assert finished.returncode == status or (status is None and finished.returncode != 0)
    assert re.search(last_line, finished.stdout.strip().rpartition("\n")[2]), finished.stdout
    launch.wait_until(lambda: {*map(state_of, processes + line)} == {"Z"})


def test_a_success_leaves_no_daemon_and_keeps_a_helpers_last_output():
    script = "setsid sleep 600 >&- 2>&- & echo $!; (sleep 0.2; echo late) &"
    finished = run("-np", 1, "sh", "-c", script)
    ((daemon, late),) = launch.by_rank(finished.stdout)
    assert (finished.returncode, state_of(daemon), late) == (0, "Z", "late")
    assert finished.stdout.endswith(f"so they have been killed: sleep (pid {daemon})\n")


def test_a_copy_that_a_rank_has_left_running_is_finished(tmp_path):
    script = f"exec 3> {tmp_path}/copy; for n in 1 2 3 4; do sleep 0.5; echo $n >&3; done &"
    assert run("-np", 1, "sh", "-c", script).stdout == ""
    assert (tmp_path / "copy").read_text().split() == ["1", "2", "3", "4"]


# Each rank says which files of /dev/shm it has mapped, and ends once rank 0 has had a line.
IN_MPI = """
import os, re, threading, roundel.numpy as hvd
hvd.init()
is_done = threading.Event()
threading.Thread(target=is_done.wait).start()
print(os.getpid(), *set(re.findall("/dev/shm/.*", open("/proc/self/maps").read())))
hvd.rank() or os.read(0, 1) or is_done.wait()
hvd.barrier()
is_done.set()
"""


def start_in_mpi():
    """Returns the launcher, the processes above rank 1 by their roles, and the mapped files."""
    command = ROUNDEL, "run", "-np", 2, sys.executable, "-c", IN_MPI
    launcher = launch.start(command, launch.unaided(), stdin=subprocess.PIPE)
    _, (line,) = launch.by_rank(launcher.stdout.readline() + launcher.stdout.readline())
    process, *files = line.split()
    above = {role: (process := parent_of(process)) for role in ("supervisor", "task", "mpirun")}
    return launcher, above, [Path(name) for name in files]


def test_a_job_whose_helpers_are_stopped_names_them_and_goes_on():
    launcher, above, _ = start_in_mpi()
    for role, words in (
        ("supervisor", "the supervisor of rank 1"),
        ("task", ""),
        ("mpirun", "mpirun"),
    ):
        os.kill(above[role], signal.SIGSTOP)
        line = launcher.stdout.readline()
        assert (words or f"(pid {above[role]})") in line
        assert line.endswith("so it has been continued\n")
    print(file=launcher.stdin, flush=True)
    assert launch.finish(launcher, timeout=60).returncode == 0


@pytest.mark.parametrize(
    "victim",
    ["mpirun", *(pytest.param(one, marks=pytest.mark.full) for one in ("task", "supervisor"))],
)
def test_no_shared_memory_is_left_behind(victim):
    launcher, above, files = start_in_mpi()
    assert files
    folders = {path.parent for path in files} - {Path("/dev/shm")}
    os.kill(above[victim], signal.SIGKILL)
    finished = launch.finish(launcher, timeout=60)
    assert finished.returncode != 0
    assert victim != "mpirun" or finished.stdout.endswith("mpirun ended with status 137\n")
    launch.wait_until(lambda: not any(path.exists() for path in [*files, *folders]), timeout=10)


def test_a_milestone_that_lacks_the_secret_is_ignored():
    source = """if 1:
        import os, socket
        name, secret = os.environ["_ROUNDEL_SUPERVISOR"].split("/")
        for start, error in (secret, "right"), ("", "bare"), ("0" * len(secret), "wrong"):
            message = f"{start}f{error}".encode()
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(message, chr(0) + name)
    """
    assert run("-np", 1, sys.executable, "-Sc", source).stdout.endswith("status 1: right\n")


@pytest.mark.parametrize("ending", ["/", "/."])
def test_a_state_folder_is_made_for_its_owner_alone(tmp_path, ending):
    command = ROUNDEL, "run", "-np", 1, "--state-dir", f"{tmp_path}/runs/a{ending}", "true"
    launch.succeed(command, umask=0o002)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("runs", "runs/a")] == [
        0o775,
        0o700,
    ]


@pytest.mark.parametrize(
    ("name", "is_kept"), [(".roundel-lock", False), ("state1-000001.zip", True)]
)
def test_a_temporary_state_folder_is_kept_only_for_its_work(tmp_path, name, is_kept):
    script = f"cd $ROUNDEL_STATE_DIR; mkdir -p trial; touch .roundel-lock trial/{name}; exit 3"
    flags = "-np", 1, "--max-restarts", 1
    assert ("to resume" in run(*flags, "sh", "-c", script, TMPDIR=tmp_path).stdout) == is_kept
    assert bool(list(tmp_path.glob("roundel-*"))) == is_kept


def test_a_program_in_a_wrapper_script_has_time_to_save():
    program = "trap 'sleep 2; echo saved; exit' TERM; echo ready; sleep 60 & wait"
    launcher, _ = start_two_ranks(f'sh -c "{program}"; echo after')
    launcher.terminate()
    assert launch.by_rank(launch.finish(launcher).stdout) == [["saved"]] * 2


def test_a_signal_is_obeyed_while_nobody_reads_the_output():
    launcher, ranks = start_two_ranks("echo $$; sleep 0.5; exec yes")
    counters = [Path(f"/proc/{process}/io") for process in ranks]

    def is_stalled():
        before = [path.read_text() for path in counters]
        time.sleep(1)
        return before == [path.read_text() for path in counters]

    launch.wait_until(is_stalled)
    launcher.terminate()
    assert launcher.wait(60) == 143
    launcher.stdout.close()


def test_a_slow_reader_gets_all_that_a_failed_job_has_written():
    # The rank ends at once, with its output waiting in the launcher's socket.
    command = ROUNDEL, "run", "-np", 1, "--grace-period", 0, "sh", "-c", "seq 50000; exit 3"
    launcher = launch.start(command, launch.unaided())
    output = ""
    while piece := launcher.stdout.read(65536):
        output += piece
        time.sleep(2)
    assert launch.finish(launcher).returncode == 3
    assert launch.by_rank(output)[0][-1] == "50000"


def test_a_log_gets_neither_colours_nor_a_pager():
    assert shell_lines("echo $TERM $PAGER", "-np", 1, TERM="xterm", PAGER="less") == ["dumb cat"]


def test_it_ends_with_the_reader_of_its_output():
    command = f"{ROUNDEL} run -np 2 yes | head -n 1; exit ${{PIPESTATUS[0]}}"
    finished = launch.run(["bash", "-c", command])
    assert (finished.returncode, finished.stdout[3:]) == (141, " y\n")


def test_a_dry_run_prints_the_command_that_a_run_uses(tmp_path):
    mpirun = launch.succeed(["sh", "-c", "command -v mpirun"]).strip()
    record = tmp_path / "record"
    launch.write_program(tmp_path / "mpirun", f'echo "$0 $*" > {record}; exec {mpirun} "$@"')
    arguments = "-np", 2, "--gloo", "--cache-capacity", 7, "touch", tmp_path / "a b"
    variables = {"PATH": launch.with_first_on_path(tmp_path), "TOKEN": "s3cret"}
    plan = run("--dry-run", *arguments, **variables).stdout
    assert not (tmp_path / "a b").exists()
    assert run(*arguments, **variables).stdout.count("--gloo has no effect") == 1
    assert "  localhost: ranks 0-1\n" in plan
    assert f" {record.read_text()}" in plan
    assert plan.endswith(f"ROUNDEL_CACHE_CAPACITY=7 touch '{tmp_path}/a b'\n")
    assert "-x TOKEN" in plan
    assert "s3cret" not in plan


def test_a_discovery_script_gives_the_hosts():
    script = "echo localhost; echo localhost"
    assert shell_lines("echo $RANK", "--host-discovery-script", script, "--slots-per-host", 2) == [
        "0",
        "1",
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("-np 1", 2, "there is no command to run"),
        ("-np 1 no-such-program", 127, "cannot run 'no-such-program': No such file"),
        ("-np 1 --no-python examples/train_digits.py", 126, "Permission denied"),
        ("--hostfile README.md true", 2, "README.md:3: "),
        ("--config-file pyproject.toml true", 2, "pyproject.toml:"),
        ("--jsrun true", 2, "only inside an LSF job"),
        ("-np 1 --output-filename README.md true", 2, "cannot write README.md/rank.0/stdout"),
        ("-np 1 --mpi-args=--nonsense true", 1, "mpirun ended with status 1 before it had started"),
        (f"-np 1 {ROUNDEL} run true", 2, "already a task of `roundel run`"),
        ("--host-discovery-script false true", 1, "script ended with status 1"),
    ],
)
def test_a_job_that_cannot_start_says_why(arguments, status, message):
    finished = run(*arguments.split())
    assert finished.returncode == status
    assert message in finished.stdout


def test_a_driver_that_hangs_is_named_and_ended(tmp_path):
    script = (
        f"[ $1 = --version ] && exec echo '(Open MPI) 4.1'; echo $$ > {tmp_path}/id; exec sleep 600"
    )
    launch.write_program(tmp_path / "mpirun", script)
    finished = run("--start-timeout", 1, "-np", 2, "true", PATH=launch.with_first_on_path(tmp_path))
    assert finished.returncode == 1
    assert "after 1 s, mpirun has not started ranks 0-1 on localhost" in finished.stdout
    assert state_of((tmp_path / "id").read_text().strip()) == "Z"
    assert "there is no mpirun on the PATH" in run("--mpi", "true", PATH=tmp_path / "none").stdout
