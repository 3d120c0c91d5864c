"""Follows docs/tutorial.md as a reader would, and compares what it prints with the page."""

import json
import re
import shlex

import pytest

from support import launch
from support.network import network
from support.slurm import slurm

BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
DECIMAL = re.compile(r"\d+\.\d+")


def apply_diff(script, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert script.read_text().count(old) == 1, old
    script.write_text(script.read_text().replace(old, new))


def follow(folder):
    """Makes the page's edits in `folder`, and stops at each command to yield it with its output."""
    for language, name, text in BLOCK.findall((launch.ROOT / "docs/tutorial.md").read_text()):
        if name:
            (folder / name).write_text(text)
        elif language == "diff":
            apply_diff(folder / "train.py", text)
        else:
            for session in text.split("$ ")[1:]:
                command, *shown = session.splitlines()
                yield shlex.split(command), shown


def lines_of_script(lines):
    """What train.py has printed, rank by rank. The launcher's own lines have times and paths."""
    printed = [line for line in lines if re.match(r"(\[\d\] )?(epoch|accuracy)", line)]
    return sorted(printed, key=lambda line: line[:3])


def assert_as_shown(output, shown):
    """Other CPUs may round the last digit differently."""
    found, expected = ("\n".join(lines_of_script(lines)) for lines in (output.splitlines(), shown))
    assert expected
    assert DECIMAL.sub("N", found) == DECIMAL.sub("N", expected), output
    found, expected = ([*map(float, DECIMAL.findall(text))] for text in (found, expected))
    assert found == pytest.approx(expected, abs=1.5e-4), output


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The folder after the steps on this host, and the two commands of the step under Slurm."""
    folder = tmp_path_factory.mktemp("tutorial")
    for command, shown in (steps := follow(folder)):
        if command[0] == "sbatch":
            return folder, command, *steps
        is_deadlock = "deadlock" in "".join(shown)
        patience = {"ROUNDEL_DEADLOCK_SECONDS": 1} if is_deadlock else {}
        finished = launch.run(command, {"CUDA_VISIBLE_DEVICES": "", **patience}, cwd=folder)
        assert finished.returncode == int(is_deadlock), finished.stdout
        if is_deadlock:
            table = [line for line in shown if line.startswith("[0]")]
            assert len(table) > 3
            assert set(table) <= set(finished.stdout.splitlines()), finished.stdout
        else:
            assert_as_shown(finished.stdout, shown)
    raise AssertionError("the page has no sbatch")


def test_the_steps_on_one_host_print_what_the_page_shows(followed):
    folder = followed[0]
    assert json.loads((folder / "run.json").read_text())["size"] == 2
    assert "<svg" in (folder / "run.html").read_text()


@pytest.mark.external
def test_the_batch_job_resumes_under_slurm(followed, tmp_path_factory):
    folder, sbatch, (cat, shown) = followed
    with network(tmp_path_factory.mktemp("slurm"), 1) as hosts, slurm(hosts) as cluster:
        finished = cluster.run("env", "-C", folder, *sbatch)
    assert finished.returncode == 0, finished.stdout
    log = launch.succeed(cat, cwd=folder)
    assert shown[0] in log
    assert_as_shown(log, shown)


@pytest.mark.parametrize("page", ["README.md", "docs/failures.md"])
def test_other_pages_quote_the_deadlock_that_the_tutorial_prints(page, tmp_path):
    (shown,) = (lines for _, lines in follow(tmp_path) if "deadlock" in "".join(lines))
    assert "\n".join(shown[1:-1]) in (launch.ROOT / page).read_text()
