"""`roundel scale`."""

import json
import sys

import pytest

from support import launch
from support.browser import open_page
from support.launch import ROUNDEL

pytestmark = pytest.mark.alone

# A step takes 20 ms, 1 ms more for each sample, and 120 ms more on two ranks. It never ends.
ENDLESS = """
import sys, time, numpy as np, roundel.numpy as hvd
hvd.init()
batch = int(sys.argv[sys.argv.index("--batch-size") + 1])
if batch > 1000:
    np.empty(2**50, np.uint8)
assert batch != 13, "unlucky"
while True:
    time.sleep(0.02 + batch / 1000 + 0.12 * (hvd.size() - 1))
    hvd.allreduce(np.zeros(10), name="gradient")
"""


def scale(folder, *arguments):
    finished = launch.run([ROUNDEL, "scale", *arguments], cwd=folder)
    data = folder / "scale.json"
    return finished, json.loads(data.read_text()) if data.exists() else None


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A folder with the report of a grid of settings, and what the command printed."""
    folder = tmp_path_factory.mktemp("scale")
    grid = "--vary", "batches=<u>x</u>", "--vary", "batch-size=5,40,9999", "--steps", 5
    finished, _ = scale(folder, "-np", "1,2", *grid, "--", sys.executable, "-c", ENDLESS)
    assert finished.returncode == 0, finished.stdout
    return folder, finished.stdout


def test_it_recommends_a_setting_and_marks_one_that_has_no_room(measured):
    folder, output = measured
    data = json.loads((folder / "scale.json").read_text())
    points = data["points"]
    assert [point["outcome"] for point in points] == ["measured", "measured", "out of memory"] * 2
    ideal = [5 / 0.025, 40 / 0.06, None, 10 / 0.145, 80 / 0.18, None]
    for point, most in zip(points, ideal, strict=True):
        assert point["throughput"] is most is None or point["throughput"] <= most
    assert points[4]["efficiency"] == pytest.approx(
        points[4]["throughput"] / points[1]["throughput"] / 2
    )
    assert data["recommended"] == points[1]
    assert "Use 1 rank, batches=<u>x</u>, batch-size=40" in output


@pytest.mark.external
def test_the_page_shows_it_in_a_browser(measured):
    page = open_page(measured[0] / "scale.html")
    assert page["verdict"] == "Use 1 rank, batches=<u>x</u>, batch-size=40"
    assert "batch-size is assumed to be the batch size of each rank" in page["text"]
    assert [plot.count("out of memory") for plot in page["plots"]] == [2, 2]


def test_the_advice_depends_on_the_hardware_and_on_the_name_of_the_batch(measured, tmp_path):
    data = json.loads((measured[0] / "scale.json").read_text())
    # Were two ranks 30% faster, that would be worth having on the same CPUs, but not a second GPU.
    one, two = (data["settings"][at]["report"]["ranks"] for at in (1, 4))
    for rank in two:
        rank["rows"] = json.loads(json.dumps(one[0]["rows"]))
        rank["rows"]["seconds"]["other"] = [0.54 * s for s in rank["rows"]["seconds"]["compute"]]
        rank["cpus"] = one[0]["cpus"]
    for gpu, advice in ("", "Use 2 ranks, "), ("H100", "Use 1 rank, "):
        for rank in one + two:
            rank["gpu"] = gpu
        (tmp_path / "scale.json").write_text(json.dumps(data))
        output = launch.succeed([ROUNDEL, "report", tmp_path / "scale.html"])
        assert f"{advice}batches=<u>x</u>, batch-size=40" in output

    (tmp_path / "scale.json").write_text(json.dumps(data).replace("batch-size", "global-batch"))
    launch.succeed([ROUNDEL, "report", tmp_path / "scale.html"])
    assert json.loads((tmp_path / "scale.json").read_text())["points"][4]["samples_per_step"] == 40


def test_a_failure_is_reported_and_too_many_ranks_are_refused(tmp_path):
    finished, _ = scale(tmp_path, "-np", "1,3", "-H", "localhost:2", "true")
    assert (finished.returncode, list(tmp_path.iterdir())) == (2, [])
    finished, data = scale(tmp_path, "--vary", "batch-size=13", sys.executable, "-c", ENDLESS)
    assert (finished.returncode, data["recommended"]) == (1, None)
    assert "AssertionError: unlucky" in finished.stdout


@pytest.mark.full
def test_it_counts_the_samples_of_the_example(tmp_path):
    grid = "-np", "1,2", "--vary", "batch-size=16,64"
    finished, data = scale(tmp_path, *grid, sys.executable, launch.EXAMPLE, "--epochs", 10**4)
    assert finished.returncode == 0, finished.stdout
    samples = [point["samples_per_step"] for point in data["points"]]
    assert samples == pytest.approx([16, 64, 16, 64], rel=0.1)  # its flag is for all ranks together
