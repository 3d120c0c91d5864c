"""What a resumed sweep keeps, and what it runs again."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from support import launch
from support.launch import ROUNDEL
from support.sweeps import logs, results, sweep

STORED = Path(__file__).with_name("stored")
PREEMPTED_ONCE = """
import os, signal, sys, time, roundel.numpy as hvd
hvd.init()
preemption = hvd.Preemption()
print("loss=9")
if os.path.exists("preempt"):
    if hvd.rank() == 0:
        os.kill(os.getpid(), signal.SIGUSR1)
    while not preemption.requested():
        time.sleep(0.01)
    sys.exit()
print("loss=1")
"""
COUNTS_ON = """
import os, sys, roundel.numpy as hvd
hvd.init()
state = hvd.elastic.ObjectState(count=0)
@hvd.elastic.run
def count(state):
    state.count += 1
    state.commit()
count(state)
print(f"count={state.count}")
sys.exit(os.path.exists("fail"))
"""


def run(folder, *arguments):
    return launch.finish(sweep(folder, *arguments))


def columns(folder, *names):
    return [tuple(row.get(name) for name in names) for row in results(folder)]


def test_each_trial_has_a_subfolder_that_only_its_own_attempts_share(tmp_path):
    (tmp_path / "train.sh").write_text("echo $ROUNDEL_TRIAL_SUBFOLDER; exit 1")
    trials = "--retry-failed", "--vary", "n=1,2", "sh", "train.sh"
    launch.run([ROUNDEL, "sweep", *trials], cwd=tmp_path)
    [default] = tmp_path.glob("sweep-*")
    default.rename(tmp_path / "out")
    first = logs(tmp_path)
    for number, log in enumerate(first, 1):
        assert re.fullmatch(rf"{default.name}/trial-{number}-[0-9a-f]{{8}}\n", log)

    run(tmp_path, *trials)
    assert logs(tmp_path) == first
    run(tmp_path, *trials[:-2], "sh", "train.sh", "--n", "{n}")  # the same trials, spelt otherwise
    kept = {path.name: path.read_text() for path in tmp_path.glob("out/logs/0001*")}
    assert kept == dict.fromkeys(["0001.1.log", "0001.previous.log", "0001.log"], first[0])

    shutil.rmtree(tmp_path / "out")
    run(tmp_path, *trials)
    assert len({*first, *logs(tmp_path)}) == 4


def test_the_table_names_another_runs_file_that_a_trial_started_from(tmp_path):
    (tmp_path / "count.py").write_text(COUNTS_ON)
    command = "ROUNDEL_STATE_DIR=runs", sys.executable, "count.py"
    (tmp_path / "trials").write_text("echo count: 0\n")
    trials = "--retry-failed", "--file", "trials", "env"
    run(tmp_path, *trials)
    assert "started from" not in results(tmp_path)[0]

    launch.succeed(["env", *command], cwd=tmp_path)
    [outside] = tmp_path.glob("runs/*.zip")
    (tmp_path / "trials").write_text("echo count: 0\n" + shlex.join(command))
    (tmp_path / "fail").touch()
    assert f"count.py) starts from another run's {outside}" in run(tmp_path, *trials).stdout
    # The second attempt resumes from the trial's own commit, so only the state can tell of this.
    (tmp_path / "fail").unlink()
    assert "1 trial started from another run's checkpoint" in run(tmp_path, *trials).stdout
    assert "another run's" not in logs(tmp_path)[1]
    assert columns(tmp_path, "count", "started from") == [("0", ""), ("3", str(outside))]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trial_that_alone_is_preempted_has_not_finished(tmp_path, ranks):
    trials = "-np", ranks, "--vary", "n=1", sys.executable, "-c", PREEMPTED_ONCE
    (tmp_path / "preempt").touch()
    finished = run(tmp_path, *trials)
    assert (finished.returncode, "was pre-empted" in finished.stdout) == (1, True), finished.stdout
    assert columns(tmp_path, "loss", "outcome") == [(None, "unfinished")]
    (tmp_path / "preempt").unlink()
    assert run(tmp_path, *trials).returncode == 0
    assert columns(tmp_path, "loss", "outcome") == [("1", "finished")]
    assert (
        "ROUNDEL_TRIAL" not in logs(tmp_path)[0]
    )  # init() warns of variables that it does not know


def test_a_trial_whose_log_fills_the_disk_has_not_finished(tmp_path):
    script = """
        mount -t tmpfs -o size=64k none small
        sweep() { "$0" sweep --dir small/out --slots-per-host 1 --vary n=1,20000,2 sh -c "$trial"; }
        trial='echo {n} >> ran; echo loss=9; seq {n}; echo loss={n}'
        sweep && exit 1
        mount -o remount,size=1m small
        sweep && cp -r small/out ."""
    (tmp_path / "small").mkdir()
    command = *launch.unshare("--map-root-user", "--mount"), "sh", "-ec", script, ROUNDEL
    output = launch.succeed(command, cwd=tmp_path)
    assert "0002.log: No space left on device" in output
    assert (tmp_path / "ran").read_text().split() == ["1", "20000", "20000", "2"]
    assert columns(tmp_path, "loss") == [("1",), ("20000",), ("2",)]


def test_results_of_a_changed_script_are_not_mixed_with_new_ones(tmp_path):
    def table_after(factor, values, *flags):
        script = f"echo $2 >> ran; echo $ROUNDEL_TRIAL_SUBFOLDER; echo loss=$(({factor} * $2))"
        (tmp_path / "train.sh").write_text(script)
        (tmp_path / "ran").write_text("")
        finished = run(tmp_path, *flags, "--vary", f"n={values}", "sh", "train.sh")
        ran = sorted((tmp_path / "ran").read_text().split())
        if finished.returncode == 2:
            assert "train.sh (or a script that it uses) changed after 2 trials" in finished.stdout
            return "refused", ran
        return columns(tmp_path, "trial", "loss"), ran

    old = [("1", "10"), ("2", "20")]
    assert table_after(10, "1,2") == (old, ["1", "2"])
    assert table_after(100, "1,2,3") == ("refused", [])
    new = [("3", "100"), ("4", "200")]
    assert table_after(100, "1,2", "--if-changed", "rerun") == (new, ["1", "2"])
    assert len({log.split()[0][-8:] for log in logs(tmp_path)}) == 4
    assert table_after(100, "1,2") == (new, [])
    assert table_after(10, "1,2") == (old, [])
    assert table_after("50 * 2", "1,2", "--if-changed", "keep") == (new, [])
    assert table_after("50 * 2", "1,2") == (new, [])


def test_a_script_that_failed_at_once_can_be_mended_with_no_question(tmp_path):
    for ending in "exit 1", "exit 2", "echo loss=1":
        (tmp_path / "train.sh").write_text(f"echo $ROUNDEL_TRIAL_SUBFOLDER >> ran; {ending}")
        run(tmp_path, "--retry-failed", "--vary", "n=1", "sh", "train.sh")
    assert columns(tmp_path, "trial", "loss", "outcome") == [("1", "1", "finished")]
    assert len({*(tmp_path / "ran").read_text().split()}) == 3


def test_a_trial_that_may_have_a_checkpoint_is_not_restarted_unasked(tmp_path):
    (tmp_path / "train.sh").write_text("echo $ROUNDEL_TRIAL_SUBFOLDER >> ran; exit 1")
    trials = "--retry-failed", "--vary", "n=1", "sh", "train.sh"
    for _ in range(2):
        run(tmp_path, *trials)
    (tmp_path / "train.sh").write_text("echo $ROUNDEL_TRIAL_SUBFOLDER >> ran")
    assert run(tmp_path, *trials).returncode == 2
    assert run(tmp_path, "--if-changed", "keep", *trials).returncode == 0
    first, *later = (tmp_path / "ran").read_text().split()
    assert later == [first, first]


def test_no_trial_starts_with_a_script_that_was_edited_during_the_sweep(tmp_path):
    (tmp_path / "train.sh").write_text("echo loss=1; echo 'echo loss=2' > new; mv new train.sh")
    trials = "--slots-per-host", 1, "--vary", "n=1,2", "sh", "train.sh"
    assert "has changed while the sweep runs" in run(tmp_path, *trials).stdout
    assert columns(tmp_path, "loss", "outcome") == [("1", "finished"), ("", "unfinished")]


def test_scripts_their_imports_and_settings_are_watched_but_not_outputs(tmp_path):
    files = {
        "code/train.py": "import os, model as m\nfrom nets import (\n    wide,  # why\n)\n",
        "code/model.py": "def build():\n    import src_only\n",
        "code/nets/__init__.py": "",
        "code/nets/wide.py": "from . import layers\nfrom ..model import build\n",
        "code/nets/layers.py": "",
        "src/src_only.py": "",
        "package/__main__.py": "",
        "jobs/run.sh": '# not plot.py\npython "$(dirname "$0")/inner.py" "$@"\n',
        "jobs/inner.py": "import sibling\n",
        "jobs/sibling.py": "",
        "quoted.py": "",
        "a.yaml": "",
        "params.json": "",
    }
    others = ["plot.py", "code/nets/unused.py", "best.yaml", "scores.json", "log.txt"]
    lines = [
        "python -O code/train.py --config=a.yaml --out best.yaml scores.json",
        "python -m package params.json log.txt",
        "bash jobs/run.sh",
        "sh -c 'python quoted.py > best.yaml'",
    ]
    for name, text in {**files, **dict.fromkeys(others, ""), "trials": "\n".join(lines)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert run(tmp_path, "--file", "trials", "true").returncode == 0
    for name in *files, *others:
        (tmp_path / name).write_text(files.get(name, "") + "# edited\n")
        finished = run(tmp_path, "--file", "trials", "true")
        assert ("changed after 1 trial " in finished.stdout) == (name in files), name
        (tmp_path / name).write_text(files.get(name, ""))


@pytest.mark.parametrize(
    ("command", "script", "used"),
    [
        ("python main.py", "try: import nets\nexcept ImportError: pass", "nets.py"),
        ("python main.py", "\ufeffimport nets", "nets.py"),
        ("python main.py", '"""Reads\nfrom a import (b\n"""\nimport nets', "nets.py"),
        ("python main.py", "# why\rimport nets", "nets.py"),
        ("python main.py", "importlib.import_module('real.m')", "real/m.py"),
        ("python main.py", "sys.path.append('real')\nimport m", "real/m.py"),
        ("python link.py", "", "real/m.py"),
        ("sh main.sh", "cd real\npython t.py", "real/m.py"),
        ("sh main.sh", 'DIR=real\ncd "$DIR"\npython -m t', "real/m.py"),
        ("sh main.sh", "cd '../other-code' && python ${SCRIPT:-t.py}", "../other-code/t.py"),
        ("sh main.sh", "cd 'my code'; python 'a+b.py'", "my code/a+b.py"),
        ("sh -c 'cd real && python t.py'", "", "real/m.py"),
    ],
)
def test_an_edit_is_noticed_however_the_script_reaches_the_file(tmp_path, command, script, used):
    folder = tmp_path / "project"
    script += "\ncp main.py copies"
    files = {used: "", "real/t.py": "import m", "main.py": script, "main.sh": script}
    for name, text in {**files, "trials": command, "copies/main.py": ""}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "link.py").symlink_to("real/t.py")
    trials = "--slots-per-host", 1, "--file", "trials", "true"
    assert run(folder, *trials).returncode == 0
    # Neither a move nor the copy that a script keeps with its results is an edit.
    folder = folder.rename(tmp_path / "moved")
    (folder / "copies/main.py").write_text(script)
    assert run(folder, *trials).returncode == 0
    (folder / used).write_text("edited = True")
    assert "changed after 1 trial " in run(folder, *trials).stdout


@pytest.mark.parametrize("version", [1, 2])
def test_the_state_of_each_version_still_opens(tmp_path, version):
    shutil.copytree(STORED / f"sweep-{version}", tmp_path / "sweep-9c8ed851")
    command = ROUNDEL, "sweep", "--vary", "lr=0.1,0.2,0.3", "echo", "loss=9"
    for _ in range(2):
        output = launch.run(command, cwd=tmp_path).stdout
        rows = [line.split()[:4] for line in output.splitlines() if line[0].isdigit()]
        assert rows == [
            ["1", "0.1", "0.5", "finished"],
            ["2", "0.2", "failed", "with"],
            ["3", "0.3", "9", "finished"],
        ]
    assert "3 of 3 trials had ended" in output


def test_a_damaged_line_of_the_state_costs_no_result_but_its_own(tmp_path):
    trials = "--vary", "n=1,2,3", "sh", "-c", "echo loss={n}"
    run(tmp_path, *trials)
    state = tmp_path / "out/state.jsonl"
    lines = state.read_bytes().splitlines(keepends=True)
    for at, line in enumerate(lines):
        record = json.loads(line)
        own = [str(record["trial"])] if "status" in record else []
        for damaged, lost in (
            (bytes(4096) + line, []),
            (line[:-1] + b"\0", []),
            (bytes(len(line)), own),
            (line[:9] + b"\xff\n", own),
        ):
            state.write_bytes(b"".join([*lines[:at], damaged, *lines[at + 1 :]]))
            finished = run(tmp_path, "--dry-run", "--slots-per-host", 1, *trials)
            assert finished.returncode == 0, finished.stdout
            assert re.findall(r"echo loss=(\d)", finished.stdout) == lost, damaged

    holed = b"".join([*lines[:2], bytes(100), *lines[2:]])
    state.write_bytes(holed)
    assert "3 of 3 trials had ended" in run(tmp_path, *trials).stdout
    assert state.read_bytes() == holed


def test_a_state_that_cannot_be_read_is_left_as_it_is(tmp_path):
    state = shutil.copytree(STORED / "sweep-1", tmp_path / "out") / "state.jsonl"
    state.chmod(0o200)
    # In a new user namespace not even root can read it.
    command = ROUNDEL, "sweep", "--dir", "out", "--vary", "lr=0.1", "true"
    finished = launch.run([*launch.unshare("--user"), *command], cwd=tmp_path)
    assert (finished.returncode, "Permission denied" in finished.stdout) == (2, True)
    state.chmod(0o600)
    assert state.read_bytes() == (STORED / "sweep-1/state.jsonl").read_bytes()
