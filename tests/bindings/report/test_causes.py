"""The report finds what has been planted. Sleeps give lower bounds that hold on any machine."""

import json
import sys
from pathlib import Path

import pytest

from support import launch
from support.browser import open_page
from support.network import network

pytestmark = pytest.mark.alone

CAUSES = Path(__file__).with_name("causes.py")
VERDICTS = {
    "healthy": "healthy",
    "slow_loader": "input-bound",
    "slow_generator": "input-bound",
    "slow_rank": "straggler",
    "slow_link": "communication-bound",
    "tiny_model": "small-model",
    "validation": "idle-ranks",
    "saving": "idle-ranks",
    "last_validation": "idle-ranks",
    "slow_environment": "input-bound",
    "frozen_backbone": "healthy",
    "many_threads": "oversubscribed",
    "compiled_whole": "healthy",
    "accumulation": "input-bound",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causes")
    with network(folder, 2) as hosts:
        job = launch.ROUNDEL, "run", "-H", "host0:1,host1:1", sys.executable, CAUSES, folder
        variables = hosts.environment(OMP_NUM_THREADS=1, OMP_WAIT_POLICY="passive")
        output = launch.succeed(hosts.on("host0", *job, *VERDICTS), variables)
    assert "Warning" not in output, output
    assert output.count("What to do") == len(VERDICTS)
    return folder


def report_of(folder, cause):
    return json.loads((folder / f"{cause}.json").read_text())


def steps_of(folder, cause):
    return [rank["step"] for rank in report_of(folder, cause)["summary"]]


@pytest.mark.parametrize("cause", VERDICTS)
def test_the_verdict_is_the_planted_cause(folder, cause):
    report = report_of(folder, cause)
    kinds = [finding["kind"] for finding in report["findings"]]
    assert report["verdict"]["kind"] == VERDICTS[cause], report["summary"]
    if cause not in ("many_threads", "tiny_model"):  # which compute, and so feel the machine's load
        assert kinds == [VERDICTS[cause]] * (VERDICTS[cause] != "healthy")


def test_it_names_the_rank_and_its_host(folder):
    for cause, title in [
        ("slow_rank", "One straggler: rank 1 on host1"),
        ("validation", "Ranks are idle while rank 0 on host0 validates"),
        ("saving", "Ranks are idle while rank 1 on host1 validates, saves or logs"),
    ]:
        assert report_of(folder, cause)["verdict"]["title"] == title
    assert "num_workers" in report_of(folder, "slow_loader")["verdict"]["advice"]
    assert "94,218 parameters" in report_of(folder, "tiny_model")["verdict"]["evidence"]


def test_each_sleep_is_in_its_own_phase(folder):
    for cause, rank, least in [
        ("slow_loader", 0, {"data": 0.04, "compute": 0.02}),
        ("slow_generator", 1, {"other": 0.04, "compute": 0.02}),
        ("slow_rank", 0, {"compute": 0.02, "waiting": 0.03}),
        ("slow_link", 0, {"communication": 0.08}),  # 1 MiB each way at 10 MB/s
        ("validation", 0, {"evaluation": 3 * 0.2 / 23, "compute": 0.02}),
        ("slow_environment", 1, {"other": 0.06, "evaluation": 0.02, "compute": 0.01}),
        ("accumulation", 0, {"other": 0.04, "compute": 0.02}),
    ]:
        step = steps_of(folder, cause)[rank]
        assert all(step[phase] >= seconds for phase, seconds in least.items()), (cause, step)
    assert report_of(folder, "healthy")["steps"] == 15 - 3
    assert report_of(folder, "accumulation")["ranks"][0]["rows"]["samples"] == [16] * (12 - 3)


@pytest.mark.external
def test_the_page_shows_it_in_a_browser(folder):
    page = open_page(folder / "slow_rank.html")
    assert page["verdict"] == "One straggler: rank 1 on host1"
    seconds = [
        part
        for step in steps_of(folder, "slow_rank")
        for part in (step["data"] + step["other"], step["compute"], *[*step.values()][-2:])
    ]
    scale = sum(page["bars"]) / sum(seconds)
    assert page["bars"] == pytest.approx([scale * part for part in seconds], abs=0.3)
