"""C++ includes point one way, as docs/architecture.md says."""

import graphlib
import re

from support.launch import ROOT

RUNTIME = (
    *("include", "base", "submission", "negotiation", "gpu", "trace", "startup", "execution"),
    *("p2p", "watchdog", "engine", "reducer", "api", "doctor"),
)
MAY_INCLUDE = {
    "common": {"common"},
    "ops": {"ops"},
    "launcher": {"launcher", "common"},
    "runtime": {"runtime", "ops", "common"},
    "bindings": {"bindings", "runtime", "ops", "common"},
}


def includes():
    """Pairs of a source file and a header of ours that it includes, but for the public headers."""
    pairs = [
        (str(path.relative_to(ROOT)), header)
        for top in MAY_INCLUDE
        for path in (ROOT / top).rglob("*.[ch]pp")
        for header in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
        if (ROOT / header).is_file()
    ]
    assert {source.split("/")[0] for source, _ in pairs} == MAY_INCLUDE.keys()
    return [(source.split("/"), header.split("/")) for source, header in pairs]


def test_a_library_includes_only_those_below_it():
    assert [pair for pair in includes() if pair[1][0] not in MAY_INCLUDE[pair[0][0]]] == []


def test_a_folder_of_the_runtime_includes_only_those_below_it():
    within = [pair for pair in includes() if pair[0][0] == pair[1][0] == "runtime"]
    assert [pair for pair in within if RUNTIME.index(pair[1][1]) > RUNTIME.index(pair[0][1])] == []


def test_no_modules_include_each_other():
    """A module is a header with its source file."""
    order = graphlib.TopologicalSorter()
    for pair in includes():
        user, used = ("/".join(parts).rpartition(".")[0] for parts in pair)
        if user != used:
            order.add(user, used)
    assert set(order.static_order())  # it raises CycleError, which lists the cycle
