"""The main job: examples/train_digits.py must learn, and end with the weights of one process."""

import contextlib
import io
import re
import runpy
import sys

import roundel.torch as hvd
from gpu_check.layout import DATA, EXAMPLES
from gpu_check.programs.device import on_gpu
from gpu_check.programs.job import result
from support.digits import check_weights_against_one_process

example = runpy.run_path(str(EXAMPLES / "train_digits.py"))
with on_gpu():
    sys.argv[1:] = "--data", str(DATA)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example["main"]()
    accuracy = hvd.broadcast_object(re.findall(r"test accuracy: ([\d.]+)%", output.getvalue()))
    assert float(*accuracy) >= 95, output.getvalue()
    # A rank's gradient that went missing would move a weight by the learning rate, which is 0.01.
    gap = check_weights_against_one_process(example, example["mnist_split"](DATA, "train"), 1e-7)
    result(
        f"accuracy {accuracy[0]}%; after an epoch the weights are within {gap:.0e} of one process's"
    )
