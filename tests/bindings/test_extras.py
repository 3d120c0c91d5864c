"""What importing an integration says when its framework cannot be used."""

import sys

from support import launch


def test_a_pytorch_that_fastai_cannot_use_is_named():
    source = "import torch; vars(torch.jit).pop('script', None); import roundel.fastai"
    assert "pip install 'torch<2.16'" in launch.run([sys.executable, "-c", source]).stdout
