"""Scripts that know nothing of Roundel run on it, and give the weights of one plain process."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from support import launch

SCRIPTS = Path(__file__).with_name("stock_scripts.py")
OF_PYTORCH = "fsdp", "tensor_parallel", "pipeline"


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (2, OF_PYTORCH),
        pytest.param(3, OF_PYTORCH, marks=pytest.mark.full),
        *[
            pytest.param(ranks, [name], marks=pytest.mark.full)
            for name in ("accelerate", "lightning")
            for ranks in (2, 3)
        ],
    ],
    ids=str,
)
def test_the_weights_are_those_of_one_process(ranks, names, tmp_path):
    script = runpy.run_path(str(SCRIPTS))
    expected = script["make_model"]()
    script["train"](expected, script["sgd"](expected), script["batches"]())
    launch.succeed([launch.ROUNDEL, "run", "-np", ranks, sys.executable, SCRIPTS, tmp_path, *names])
    for name in names:
        for rank in range(ranks):
            carrier, weights = torch.load(tmp_path / f"{name}-{rank}.pt")
            assert carrier == "roundel"
            torch.testing.assert_close(dict(weights), dict(expected.state_dict()))
