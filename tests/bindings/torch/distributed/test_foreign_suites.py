"""The tests in PyTorch's and Accelerate's installed packages, on Gloo and on Roundel."""

import sys
from pathlib import Path

import pytest

from support import launch

PYTORCH_SUITE = Path(__file__).with_name("pytorch_suite.py")

# PyTorch's tests that pass on Gloo and not on Roundel. docs/existing-scripts.md gives the reasons.
DIFFERENCES = {
    "test_ddp_logging_data_cpu": "'custom' != 'gloo'",
    "test_monitored_barrier_gloo": "Rank 1 failed to pass monitoredBarrier in 2000 ms",
    "test_monitored_barrier_gloo_rank_0_timeout": "Ranks 1, 2 failed to pass monitoredBarrier",
}
# Accelerate's test_ddp_comm_hook needs GPUs.
ACCELERATE_SCRIPTS = "ops", "script", "sync", "distributed_data_loop"

# Runs the script in the module of argv[1], and says which back end it had at its end. Accelerate
# joins uneven inputs only on GPUs, so on CPUs those tests fail on any back end.
RUN_ACCELERATE_SCRIPT = """
import importlib, sys, torch, torch.distributed as dist
script = importlib.import_module(sys.argv.pop())
for name in dir(script):
    if name.startswith(("test_can_join", "test_join")):
        setattr(script, name, lambda *_: None)
destroy, dist.destroy_process_group = dist.destroy_process_group, lambda *_: None
script.main()
print("carried by", dist.group.WORLD._get_backend(torch.device("cpu")).name())
destroy()
"""


def outcomes_of(pattern, take_over, folder):
    """For each test that was not skipped: the back end on which it passed, or what went wrong."""
    folder.mkdir()
    command = [launch.ROUNDEL, "run", "-np", 3, "--take-over", take_over, sys.executable]
    outcomes = {}
    while True:
        finished = launch.run([*command, PYTORCH_SUITE, folder, pattern], timeout=1500)
        new = [one for one in folder.glob("*/") if one.name not in outcomes]
        for test in new:
            said = [one.read_text() for one in test.glob("outcome.*")]
            has_passed = len(said) == 3 and len(set(said)) == 1
            outcomes[test.name] = (
                said[0] if has_passed else "\n".join([*said, finished.stdout[-3000:]])
            )
            (folder / f"{test.name}.over").touch()
        if finished.returncode == 0:
            return {name: outcome for name, outcome in outcomes.items() if outcome != "skipped"}
        assert new, finished.stdout


def test_pytorchs_tests_of_messages_and_bits_pass(tmp_path):
    pattern = (
        "^test_(send_recv(_any_source|_with_tag)?|isend|irecv|batch_isend_irecv_gloo.*|.*band.*)$"
    )
    outcomes = outcomes_of(pattern, "gloo", tmp_path / "ours")
    assert len(outcomes) >= 7
    assert outcomes == dict.fromkeys(outcomes, "roundel")


@pytest.mark.full
def test_pytorchs_tests_that_pass_on_gloo_pass_on_roundel(tmp_path):
    theirs, ours = (outcomes_of(".", who, tmp_path / who) for who in ("none", "gloo"))
    passed = [name for name, outcome in theirs.items() if outcome == "gloo"]
    assert len(passed) >= 100
    failures = {name: ours[name] for name in passed if ours[name] != "roundel"}
    assert failures.keys() == DIFFERENCES.keys(), failures
    for name, words in DIFFERENCES.items():
        assert words in failures[name]


@pytest.mark.parametrize(
    ("name", "take_over"),
    [
        pytest.param(name, who, marks=[pytest.mark.full] * ((name, who) != ("ops", "gloo")))
        for name in ACCELERATE_SCRIPTS
        for who in ("none", "gloo")
    ],
)
def test_accelerates_scripts_pass(name, take_over, tmp_path):
    module = f"accelerate.test_utils.scripts.test_{name}"
    command = launch.ROUNDEL, "run", "-np", 2, "--take-over", take_over, sys.executable
    output = launch.succeed([*command, "-c", RUN_ACCELERATE_SCRIPT, module], cwd=tmp_path)
    assert output.count(f"carried by {'gloo' if take_over == 'none' else 'roundel'}") == 2, output
