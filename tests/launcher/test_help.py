"""The help of `roundel`, of each subcommand and of `horovodrun`."""

import re
from pathlib import Path

import pytest

from support import launch
from support.launch import ROUNDEL

HOROVODRUN = Path(ROUNDEL).with_name("horovodrun")
TAKING_NP = [[ROUNDEL, name] for name in ("run", "doctor", "scale", "sweep")] + [[HOROVODRUN]]


def label(command):
    return Path(command[-1]).name


def flags_in_help(command):
    """Each flag's synopsis and description. An entry goes on over the lines indented below it."""
    text = launch.succeed([*command, "--help"], launch.unaided())
    assert max(map(len, text.splitlines())) <= 80
    assert re.search(r"(?i)examples?:\n  roundel ", text)
    entries = re.findall(r"^  (-.*(?:\n {4,}.*)*)", text, re.MULTILINE)
    return [re.split(r"\s{2,}", entry + "  ", maxsplit=1) for entry in entries]


@pytest.mark.parametrize("command", [[ROUNDEL], [ROUNDEL, "report"], *TAKING_NP], ids=label)
def test_every_flag_has_a_description(command):
    flags = flags_in_help(command)
    assert flags[-1][0] == "-h, --help"
    assert [synopsis for synopsis, description in flags if len(description.split()) < 3] == []


@pytest.mark.parametrize("command", TAKING_NP, ids=label)
def test_np_is_the_first_flag(command):
    assert flags_in_help(command)[0][0].startswith("-np, ")
