import json
import re

import pytest
import torch

from support import launch

BENCH = launch.ROOT / "tools/bench"
QUICK = "--repeats", 1, "--seconds", 0.01


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.syspath_prepend(launch.ROOT / "tools")
    from benchmark import worker

    return worker


@pytest.mark.full
def test_it_prints_ratios_and_names_an_absent_peer(tmp_path):
    report = tmp_path / "figures.json"
    rows = "--rows", "4KiB", "fp16", "mlp", "ddp"
    output = launch.succeed([BENCH, *QUICK, *rows, "--horovod", tmp_path, "--json", report])
    figures = json.loads(report.read_text())
    ratio = figures["Gloo"]["4KiB"] / figures["Roundel"]["4KiB"]
    assert re.search(rf"\| 4 KiB .*\| absent .*\({ratio:.1f}x\)", output)
    assert f"Horovod is absent: there is none in {tmp_path}" in output
    assert set(figures["MPI"]) == {"4KiB"}
    for key in "mlp", "transformer":
        assert f"for the {key} is {figures['Roundel'].pop(f'ddp {key}'):.2f}x" in output
    assert set(figures["Gloo"]) == set(figures["Roundel"]) == {"4KiB", "fp16", "mlp"}


@pytest.mark.full
@pytest.mark.parametrize(("row", "count"), [("tensorflow", 6), ("jax", 3), ("keras-torch", 1)])
def test_it_measures_the_other_frameworks(row, count, tmp_path):
    report = tmp_path / "figures.json"
    output = launch.succeed([BENCH, *QUICK, "--rows", row, "--json", report], timeout=600)
    ratios = json.loads(report.read_text())["Roundel"]
    assert len(ratios) == count
    for title, ratio in ratios.items():
        assert f"{title}: {ratio:.2f} (± " in output


def test_it_measures_the_launcher_and_the_watchdog(tmp_path):
    report = tmp_path / "figures.json"
    output = launch.succeed([BENCH, *QUICK, "--rows", "launch", "watchdog", "--json", report])
    figures = json.loads(report.read_text())
    assert f"({figures['Roundel']['launch'] / figures['MPI']['launch']:.2f}x, " in output
    assert f"The watchdog adds {figures['Roundel']['watchdog 4 B'] - 1:+.1%}" in output


@pytest.mark.full
def test_it_measures_the_report_and_the_sweep(tmp_path):
    report = tmp_path / "figures.json"
    output = launch.succeed([BENCH, *QUICK, "--rows", "report", "sweep", "--json", report])
    figures = json.loads(report.read_text())
    for title in "report", "timeline":
        assert f"The {title} adds {figures['Roundel'][title] - 1:+.1%}" in output
    for runner in "Roundel", "xargs":
        assert 0 < figures[runner]["sweep"] < 1
        assert f"{runner} keeps 2 slots {figures[runner]['sweep']:.1%} busy" in output


def test_the_workloads_have_their_stated_sizes(worker):
    resnet = worker.ROWS["resnet"].sizes
    assert (len(resnet), sum(resnet)) == (161, 25_557_032)  # as torchvision documents
    for key, thousands in ("mlp", 94), ("transformer", 12_609):
        model = worker.make_workload(key)[0]
        assert sum(map(torch.numel, model.parameters())) // 1000 == thousands


def test_a_wrong_sum_stops_it(worker):
    class DoesNothing:
        rank, size = 0, 2

        def sum_one(self, tensor, name):
            pass

        sum_many = sum_one

    with pytest.raises(SystemExit, match="the sum is wrong"):
        worker.time_allreduce(DoesNothing(), worker.ROWS["4KiB"], 0.001)


@pytest.mark.full
def test_it_runs_the_real_horovod():
    command = [BENCH, *QUICK, "--install-horovod", "--peers", "Horovod", "--rows", "4B", "mlp"]
    assert re.search(r"\| 4 B, blocking .*\(\d+\.\dx\)", launch.succeed(command, timeout=1200))
