import json
import platform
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
    files = "--json", report, "--plot", tmp_path / "plot.png"
    rows = "--rows", "4KiB", "fp16", "mlp", "allgather-256KiB", "alltoall-256KiB"
    rows += "broadcast-256KiB", "reducescatter-256KiB"
    peers = "--horovod", tmp_path, "--mpis", "system"
    output = launch.succeed([BENCH, *QUICK, *rows, *peers, *files])
    figures = json.loads(report.read_text())
    ratio = figures["Gloo"]["4KiB"] / figures["Roundel"]["4KiB"]
    assert re.search(rf"\| 4 KiB .*\| absent .*\({ratio:.1f}x\)", output)
    assert f"Horovod is absent: there is none in {tmp_path}" in output
    assert set(figures["Floor"]) == {"4KiB", "mlp"}
    assert set(figures["MPI"]) == {row for row in rows if "KiB" in row}
    assert re.search(r"Targets met: \d of 6", output)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert set(figures["Gloo"]) == {"4KiB", "fp16", "mlp"}
    assert set(figures["Roundel"]) == {*figures["Gloo"], *figures["MPI"]}


@pytest.mark.full
def test_it_compares_the_cpp_interface_with_the_fastest_mpi(tmp_path):
    report = tmp_path / "figures.json"
    rows = {"4B-cpp": "4 B, from C++", "4B-persistent": "4 B, from C++, persistent"}
    command = [BENCH, *QUICK, "--peers", "MPI", "--rows", *rows, "--json", report]
    output = launch.succeed(command, timeout=1200)
    figures = json.loads(report.read_text())
    mpis = ["Open MPI", "MPICH"] + ["Intel MPI"] * (platform.machine() == "x86_64")
    for key, title in rows.items():
        fastest = min(mpis, key=lambda name: figures[name][key])
        assert figures["MPI"][key] == figures[fastest][key]
        assert (
            f"{title}: {figures[fastest][key] / figures['Roundel'][key]:.3g}x {fastest}" in output
        )


@pytest.mark.full
def test_it_compares_an_unchanged_script_with_torchrun(tmp_path):
    report = tmp_path / "figures.json"
    command = [*launch.on_loopback(), BENCH, *QUICK, "--rows", "unchanged", "--json", report]
    output, figures = launch.succeed(command), json.loads(report.read_text())
    assert re.search(r"Targets met: \d+ of 10", output)
    for key, ours in figures["Roundel"].items():
        ratio = re.escape(f"({figures['Gloo'][key] / ours:.2f}x)")
        assert re.search(f"{key.removeprefix('unchanged ')}: .* {ratio}", output)


@pytest.mark.full
def test_it_measures_torch_distributed(tmp_path):
    report = tmp_path / "figures.json"
    output = launch.succeed([BENCH, *QUICK, "--rows", "distributed", "--json", report])
    assert re.search(r"Targets met: \d of 2", output)
    for title, ratio in json.loads(report.read_text())["Roundel"].items():
        assert f"{title.removeprefix('distributed ')}: {ratio:.2f}x (± " in output


@pytest.mark.full
@pytest.mark.parametrize(("row", "count"), [("tensorflow", 6), ("jax", 3), ("keras-torch", 1)])
def test_it_measures_the_other_frameworks(row, count, tmp_path):
    report = tmp_path / "figures.json"
    output = launch.succeed([BENCH, *QUICK, "--rows", row, "--json", report], timeout=600)
    ratios = json.loads(report.read_text())["Roundel"]
    assert len(ratios) == count
    for title, ratio in ratios.items():
        assert f"{title.removeprefix('frameworks ')}: {ratio:.2f} (± " in output


@pytest.mark.full
def test_a_simulated_allreduce_keeps_up_with_the_better_mpi(tmp_path):
    files = "--json", tmp_path / "figures.json", "--plot", tmp_path / "plot.png"
    command = [BENCH, "--rows", "simulated", "--simulated-hosts", 16, *files]
    assert "Met.    Roundel without its vote, 16 simulated hosts" in launch.succeed(
        command, timeout=900
    )
    figures = json.loads((tmp_path / "figures.json").read_text())
    ours, one_round = figures["Roundel"], figures["MPICH"]["simulated 16 4"]
    assert ours["simulated 16 4"] <= 1.01 * one_round
    for key, seconds in ours.items():
        assert seconds <= 1.1 * min(figures[mpi][key] for mpi in ("Open MPI", "MPICH")) + one_round
    # No allreduce can beat four hops of 1 us, or the time of its bytes on a link of 100 Gbit/s.
    assert ours["simulated 16 4"] > 4e-6
    assert ours[f"simulated 16 {64 << 20}"] > 2 * 15 / 16 * (64 << 20) / 12.5e9
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
def test_it_measures_over_tcp_and_between_distant_hosts(tmp_path):
    report = tmp_path / "figures.json"
    command = [BENCH, *QUICK, "--rows", "tcp", "delay", "--json", report]
    output, figures = launch.succeed(command, timeout=900), json.loads(report.read_text())
    ratio = figures["Open MPI"]["tcp 4MiB"] / figures["Roundel"]["tcp 4MiB"]
    assert f"4 MiB over TCP: {ratio:.3g}x MPI" in output
    assert figures["Roundel"]["delay 16 allreduce"] > 3e-3  # the packets really are held


def test_sampling_keeps_its_budget_when_calls_become_slow(monkeypatch):
    monkeypatch.syspath_prepend(launch.ROOT / "tools")
    from benchmark import sampling

    durations, spent = iter([2e-6] * 2000 + [2e-3] * 100_000), []
    monkeypatch.setattr(sampling, "perf_counter", lambda: sum(spent))
    samples = sampling.sample_for(1.0, lambda: spent.append(next(durations)), highest=float)
    assert len(samples) == len(spent)
    assert 1.0 <= sum(spent) <= 1.2


def test_it_measures_the_launcher_and_the_watchdog(tmp_path):
    report = tmp_path / "figures.json"
    output = launch.succeed([BENCH, *QUICK, "--rows", "launch", "watchdog", "--json", report])
    figures = json.loads(report.read_text())
    ratio = figures["Roundel without MPI"]["launch"] / figures["MPI"]["launch"]
    assert re.search(rf"--no-mpi: \d+ ms \({ratio:.2f}x\)", output)
    assert f"The watchdog adds {figures['Roundel']['watchdog 4 B'] - 1:+.1%}" in output


@pytest.mark.full
def test_it_measures_checkpoints_against_a_plain_save(tmp_path):
    report = tmp_path / "figures.json"
    output = launch.succeed([BENCH, *QUICK, "--rows", "checkpoints", "--json", report])
    ratios = json.loads(report.read_text())["Roundel"]
    assert len(ratios) == 6
    for key, ratio in ratios.items():
        assert f"{key.removeprefix('checkpoints ')}: {ratio:.2f}x" in output


@pytest.mark.full
def test_it_measures_the_report_and_the_sweep(tmp_path):
    report = tmp_path / "figures.json"
    output = launch.succeed([BENCH, *QUICK, "--rows", "report", "sweep", "--json", report])
    figures = json.loads(report.read_text())
    for title in "report", "timeline":
        assert f"The {title} adds {figures['Roundel'][f'report {title}'] - 1:+.1%}" in output
    for runner in "Roundel", "xargs":
        assert 0 < figures[runner]["sweep"] < 1
        assert f"{runner} keeps 2 workers {figures[runner]['sweep']:.1%} busy" in output


def test_a_hosts_traffic_does_not_grow_with_its_ranks(tmp_path):
    report = tmp_path / "figures.json"
    output = launch.succeed([BENCH, *QUICK, "--rows", "network", "--json", report])
    launch.need("is absent" not in output, "iproute2, and the right to make namespaces")
    figures = json.loads(report.read_text())["Roundel"]
    for ranks in 1, 2:
        # Half of the tensor goes out as terms and half as totals. The rest is headers.
        assert 1 < figures[f"traffic {ranks}"] < 1.1
        assert 0 < figures[f"link {ranks}"] < 1, "the link is not held to its rate"


@pytest.mark.full
def test_it_sweeps_the_settings(tmp_path):
    report = tmp_path / "figures.json"
    rows = "--peers", "--rows", "knobs", "4B", "mlp"
    output = launch.succeed([BENCH, *QUICK, *rows, "--json", report])
    figures = json.loads(report.read_text())["Roundel"]
    for key in "4B", "mlp":
        ratio, title = max((v, k) for k, v in figures.items() if k.startswith(f"{key} ROUNDEL_"))
        assert re.search(rf"take {ratio:.2f}x .* {title.split()[1]}\.", output)


def test_a_target_is_judged_only_where_it_was_measured(worker):
    from benchmark.rows import DISTRIBUTED_GATHER, DISTRIBUTED_SMALL
    from benchmark.targets import verdicts

    ours = {"4B": 2, "4MiB": 2, "64MiB": 4, "resnet": 1, "transformer": 0.95, "10k": 1, "100k": 11}
    ours |= {f"distributed {title}": 1.5 for title in (DISTRIBUTED_SMALL, DISTRIBUTED_GATHER)}
    mpis = {"Open MPI": {"4MiB": 8}, "MPICH": {"4MiB": 3}, "MPI": {"4MiB": 3}}
    peers = {"Gloo": {"4B": 100}, "Floor": {"64MiB": 3, "transformer": 0.96}, **mpis}
    assert list(verdicts({"Roundel": ours, **peers})) == [
        (True, "4 B, blocking: 50x Gloo (at least 50)"),
        (False, "4 MiB: 1.5x MPICH (at least 2)"),
        (True, "64 MiB: 0.75x Floor (at least 0.75)"),
        (False, "Step efficiency, 12.6M-parameter transformer: 0.950 (at least 0.96)"),
        (True, f"torch.distributed, {DISTRIBUTED_SMALL}: 1.5x the time (at most 2)"),
        (False, f"torch.distributed, {DISTRIBUTED_GATHER}: 1.5x the time (at most 1)"),
        (True, "Ten times the tensors in flight: 11x the time (at most 12)"),
    ]


@pytest.mark.parametrize(
    ("ours", "floor", "is_met"),
    [(0.92, 0.99, True), (0.91, 0.93, True), (0.91, 0.95, False), (0.91, None, False)],
)
def test_the_mlp_also_meets_its_target_close_to_the_floor(worker, ours, floor, is_met):
    from benchmark.targets import verdicts

    figures = {"Roundel": {"mlp": ours}, "Floor": {"mlp": floor} if floor else {}}
    assert [verdict for verdict, _ in verdicts(figures)] == [is_met]


def test_an_mpi_that_cannot_be_installed_is_absent(worker, monkeypatch, tmp_path):
    from benchmark import mpis

    monkeypatch.setattr(mpis, "BUILD", tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert mpis.find("mpich", []) == "pip could not install mpich==5.*"
    assert not list(tmp_path.iterdir()), "the next run would take it for an install"


def test_the_workloads_have_their_stated_sizes(worker):
    resnet = worker.ROWS["resnet"].sizes
    assert (len(resnet), sum(resnet)) == (161, 25_557_032)  # as torchvision documents
    from benchmark.models import make_workload

    for key, thousands in ("mlp", 94), ("transformer", 12_609):
        model = make_workload(key)[0]
        assert sum(map(torch.numel, model.parameters())) // 1000 == thousands


def test_a_wrong_sum_stops_it(worker):
    class DoesNothing:
        rank, size = 0, 2

        def sum_one(self, tensor, name):
            pass

        sum_many = sum_one

    with pytest.raises(SystemExit, match="the sum is wrong"):
        worker.time_allreduce(worker.ROWS["4KiB"], DoesNothing(), 0.001)


@pytest.mark.full
def test_it_runs_the_real_horovod():
    command = [BENCH, *QUICK, "--install-horovod", "--peers", "Horovod", "--rows", "4B", "mlp"]
    assert re.search(r"\| 4 B, blocking .*\(\d+\.\d\d?x\)", launch.succeed(command, timeout=1200))
