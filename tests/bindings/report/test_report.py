"""How a report is asked for, and what it survives."""

import json
import signal
import sys

import pytest

from support import launch
from support.browser import open_page
from support.launch import ROUNDEL

pytestmark = pytest.mark.alone

LOOP = """
import sys, time, numpy as np, roundel.numpy as hvd
hvd.init()
hvd.allreduce(np.zeros(10**5), name="statistics")
for step in range(int(sys.argv[1])):
    time.sleep(0.002 + 0.01 * hvd.rank())
    if step % 100 == 0:
        hvd.allreduce(np.zeros(10**4), name="confusion matrix")
    for name, size in ("weight", 1000), ("twin", 1000), (None, 1), (None, 1):
        hvd.allreduce(np.zeros(size), name=name)
"""
MARKUP = "<u>a</u>&amp;<script>\"'"

ON_GPU = """
import torch, roundel.torch as hvd
from support.simulated_torch import current_stream, gpu, on_gpu

class Model(torch.nn.Linear):
    def forward(self, batch):
        gpu.delay(current_stream().cuda_stream, 20 + 40 * hvd.rank())
        return super().forward(batch)

with on_gpu():
    model = Model(4, 4)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0), root_rank=0)
    for _ in range(25):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
"""

KERAS = """
import time, keras, numpy as np, roundel.keras as hvd
hvd.init()
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(2**15)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
for _ in range(30):
    time.sleep(0.2 * hvd.rank())
    model.train_on_batch(np.ones((1, 64), "f"), np.ones((1, 2**15), "f"))
"""


def loop(steps):
    return sys.executable, "-c", LOOP, steps


@pytest.fixture(scope="module")
def without_framework(tmp_path_factory):
    """The page of a NumPy program's report, and what the job printed."""
    page = tmp_path_factory.mktemp("numpy") / "a b.html"
    return page, launch.succeed([ROUNDEL, "run", "-np", 2, "--report", page, *loop(110)])


def test_a_program_with_no_framework_is_paced_by_its_allreduces(without_framework):
    page, output = without_framework
    assert output.startswith("roundel: 106 steps of ")  # one finds the pace, and three warm up
    assert "\nroundel: One straggler: rank 1 on " in output
    assert output.endswith(f"the plots are in {page}, and the data in a b.json\n")

    data = json.loads(page.with_suffix(".json").read_text())
    assert (data["format"], data["version"], data["steps"]) == ("roundel-report", 1, 106)


@pytest.mark.parametrize("in_browser", [False, pytest.param(True, marks=pytest.mark.external)])
def test_markup_and_escapes_in_a_name_stay_text(without_framework, tmp_path, in_browser):
    page = tmp_path / "report.html"
    data = json.loads(without_framework[0].with_suffix(".json").read_text())
    data["ranks"][1]["host"] = data["ranks"][1]["gpu"] = f"{MARKUP}\x1b[2J"
    page.with_suffix(".json").write_text(json.dumps(data))
    assert "\x1b" not in launch.succeed([ROUNDEL, "report", page])
    assert MARKUP not in page.read_text()
    if in_browser:
        assert open_page(page)["verdict"] == f"One straggler: rank 1 on {MARKUP}\\x1b[2J"


def test_a_job_that_is_ended_or_killed_leaves_a_report(tmp_path):
    def has_steps():
        ranks = json.loads(data.read_text())["ranks"] if data.exists() else []
        return len(ranks) == 2 and all(len(rank["rows"]["steps"]) > 5 for rank in ranks)

    for sent in signal.SIGTERM, signal.SIGKILL:
        page, data = (tmp_path / f"{sent.name}.{kind}" for kind in ("html", "json"))
        job = launch.start([ROUNDEL, "run", "-np", 2, *loop(10**6)], {"ROUNDEL_REPORT": page})
        launch.wait_until(has_steps)
        job.send_signal(sent)
        output = launch.finish(job).stdout
        if sent == signal.SIGKILL:
            output = launch.succeed([ROUNDEL, "report", data])
        assert "One straggler" in output
        assert "One straggler" in page.read_text()


def test_a_short_run_gets_no_verdict_and_a_silent_one_no_page(tmp_path):
    page = tmp_path / "report.html"
    assert "Too few steps" in launch.succeed(loop(3), {"ROUNDEL_REPORT": page})
    output = launch.succeed([ROUNDEL, "run", "-np", 1, "--report", page, "true"])
    assert "there is no report" in output
    output = launch.run([ROUNDEL, "run", "-np", 1, "--report", page, "false"]).stdout
    assert "report.html is from an earlier run" in output


def test_files_that_would_be_lost_or_cannot_be_written_are_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for name, reason in [
        ("train.py", "must end in .html"),
        ("config.html", "config.json, which is not a Roundel report"),
        ("absent/report.html", "No such file"),
    ]:
        finished = launch.run([ROUNDEL, "run", "--report", tmp_path / name, "true"])
        assert (finished.returncode, reason in finished.stdout) == (2, True), finished.stdout
    finished = launch.run(loop(1), {"ROUNDEL_REPORT": tmp_path / "config.html"})
    assert "ValueError: bad setting: rank 0 has ROUNDEL_REPORT=" in finished.stdout
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_a_page_without_data_says_where_to_look(tmp_path):
    finished = launch.run([ROUNDEL, "report", tmp_path / "run.html"])
    assert finished.returncode == 1
    assert "run.json, does not exist" in finished.stdout


def test_a_timeline_cannot_take_the_place_of_the_data(tmp_path):
    page = {"ROUNDEL_REPORT": tmp_path / "run.html"}
    finished = launch.run(loop(1), page | {"ROUNDEL_TIMELINE": tmp_path / "run.json"})
    assert "where the report keeps its data" in finished.stdout
    assert "the plots are in" in launch.succeed(loop(1), page)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_it_counts_the_steps_of_keras(tmp_path, backend):
    page = tmp_path / "report.html"
    job = ROUNDEL, "run", "-np", 2, "--report", page, sys.executable, "-c", KERAS
    launch.succeed(job, {"KERAS_BACKEND": backend})
    data = json.loads(page.with_suffix(".json").read_text())
    assert data["steps"] == 30 - 4  # paced by allreduces, since Keras has its own optimizers
    assert not any(rank["sees_model"] for rank in data["ranks"])
    assert (data["verdict"]["kind"], data["verdict"]["ranks"]) == ("straggler", [1])


@pytest.fixture(scope="module")
def on_simulated_gpu(tmp_path_factory):
    """The page of such a job's report."""
    page = tmp_path_factory.mktemp("gpu") / "report.html"
    variables = {
        **launch.simulating_gpus(page.parent),
        "LD_LIBRARY_PATH": launch.PRELOADED_GPU.parent,  # for the simulated NVML
        "ROUNDEL_REPORT": page,
    }
    launch.succeed(launch.python_on(2, "-c", ON_GPU), variables)
    return page


def test_on_a_simulated_gpu_it_has_the_gpus_times_and_readings(on_simulated_gpu):
    page = on_simulated_gpu
    data = json.loads(page.with_suffix(".json").read_text())
    assert all(rank["is_timed_on_gpu"] for rank in data["ranks"])
    assert (data["verdict"]["kind"], data["verdict"]["ranks"]) == ("straggler", [1])
    assert "Its GPU is at 88 °C" in data["verdict"]["evidence"]
    first, second = data["summary"]
    readings = [first[f"gpu_{name}"] for name in ("busy", "memory", "celsius", "watts")]
    assert readings == pytest.approx([0.97, 30 * 2**30, 61, 312.5])
    assert second["gpu_busy"] is None
    assert "GPU temperature" in page.read_text()


@pytest.mark.external
def test_the_page_of_a_gpu_job_fits_in_a_browser(on_simulated_gpu):
    assert "GPU temperature" in open_page(on_simulated_gpu)["text"]
