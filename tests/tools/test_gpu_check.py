import pytest

from support import launch

REHEARSAL = [launch.ROOT / "tools/gpu-check", "--no-build", "--rehearse"]


@pytest.mark.full
@pytest.mark.parametrize(("visible", "ranks"), [("GPU-5e,GPU-07,GPU-c1", 3), ("0", 1)])
def test_every_part_runs_on_simulated_gpus_and_prints_no_time(visible, ranks):
    output = launch.succeed(REHEARSAL, {"CUDA_VISIBLE_DEVICES": visible}, timeout=600)
    assert f"passed: Conformance and stream ordering through NCCL, on {ranks} rank(s)" in output
    assert output.count("\npassed: ") == 12
    assert "Allreduce on the GPU: sums correct" in output
    assert "the weights are within" in output
    assert " us," not in output
    assert " ms," not in output


def test_it_says_why_it_cannot_run():
    for variables, reason in (
        ({"CUDA_VISIBLE_DEVICES": ""}, "no GPU is visible"),
        ({"SIMULATED_DRIVER": "12020"}, "the NVIDIA driver is too old"),
    ):
        finished = launch.run(REHEARSAL, variables)
        assert finished.returncode == 1
        assert reason in finished.stdout
