"""One program under the real Horovod and under roundel-horovod. Horovod is the oracle."""

import json
import sys
import tempfile
from pathlib import Path

import pytest

from support import launch

pytestmark = pytest.mark.external

PROGRAM = Path(__file__).with_name("program.py")


# Two ranks have no process set left to add, nor a rank outside one.
@pytest.fixture(
    scope="module", params=[3, *(pytest.param(n, marks=pytest.mark.full) for n in (2, 4))]
)
def observations(request):
    """Horovod's and Roundel's, by rank."""
    ranks, real = request.param, launch.real_horovod() / "bin"
    commands = (
        [real / "mpirun", "-np", ranks, real / "python"],
        [launch.ROUNDEL.with_name("horovodrun"), "-np", ranks, sys.executable],
    )
    both = []
    for command in commands:
        with tempfile.TemporaryDirectory() as folder:
            launch.succeed([*command, PROGRAM, folder], {"PYTHONPATH": None})
            both.append([json.loads(Path(folder, f"{r}.json").read_text()) for r in range(ranks)])
    return list(zip(*both, strict=True))


def pairs(observations, section):
    """(rank, name, Horovod's, Roundel's)"""
    for rank, (theirs, ours) in enumerate(observations):
        assert theirs[section]
        assert theirs[section].keys() == ours[section].keys()
        for name, expected in theirs[section].items():
            yield rank, name, expected, ours[section][name]


def are_close(expected, actual, tolerance=1e-12):
    if isinstance(expected, dict) and expected.keys() == actual.keys():
        return all(are_close(expected[key], actual[key], tolerance) for key in expected)
    if isinstance(expected, list) and len(expected) == len(actual):
        if expected[:1] == ["torch.float32"]:
            tolerance = 1e-6
        return all(are_close(*pair, tolerance) for pair in zip(expected, actual, strict=True))
    if isinstance(expected, float):
        return actual == pytest.approx(expected, rel=tolerance, abs=tolerance)
    return actual == expected


def test_every_collective_gives_the_same_bits_and_types(observations):
    assert [pair for pair in pairs(observations, "exact") if pair[2] != pair[3]] == []


def test_gradients_adasum_and_training_agree_but_for_rounding(observations):
    assert [pair for pair in pairs(observations, "close") if not are_close(*pair[2:])] == []


def test_whatever_catches_horovods_exception_catches_ours(observations):
    wrong = [
        pair for pair in pairs(observations, "raises") if not set() < set(pair[2]) <= set(pair[3])
    ]
    assert wrong == []


def test_refusals_that_are_lifted(observations):
    assert [pair for pair in pairs(observations, "lifted") if not pair[2] or pair[3]] == []


def test_every_function_takes_horovods_arguments_in_its_order(observations):
    theirs, ours = (one["signatures"] for one in observations[0])
    assert theirs.keys() <= ours.keys()
    for name in theirs:
        assert ours[name][: len(theirs[name])] == theirs[name], name
