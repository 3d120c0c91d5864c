"""Runs fastai_cases.py. Importing fastai changes PyTorch's classes, so only the ranks do."""

import sys

import pytest

from support import launch
from support.ranks import Job, run_modules


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.full)])
def test_the_callback(ranks):
    settings = "MPLBACKEND=agg ROUNDEL_BUCKET_SIZE=64"
    job = Job(ranks, settings, is_shared=True, python_path=launch.path_for_fastai())
    run_modules(job, "bindings.fastai_cases")


def test_a_pytorch_that_fastai_cannot_use_is_named():
    source = "import torch; vars(torch.jit).pop('script', None); import roundel.fastai"
    assert "pip install 'torch<2.16'" in launch.run([sys.executable, "-c", source]).stdout
