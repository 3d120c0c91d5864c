import gzip
import re
import runpy
import sys

import pytest
import torch

from support import launch
from support.digits import check_weights_against_one_process
from support.launch import EXAMPLE
from support.mnist import idx
from support.ranks import THREE, Job, on


def accuracy_in(output):
    assert re.search(r"samples per second: [\d,]+ ", output)
    return float(re.search(r"test accuracy: ([\d.]+)%", output)[1])


@pytest.mark.parametrize(
    "launcher",
    [pytest.param([], marks=pytest.mark.full), [launch.ROUNDEL, "run", "-np", 2]],
    ids=["1", "2"],
)
def test_it_reaches_97_percent(launcher):
    output = launch.succeed([*launcher, sys.executable, EXAMPLE], launch.unaided())
    assert "warning" not in output.lower()
    assert accuracy_in(output) >= 97
    assert output.count("  0%|          | 0/") == 1


@on(THREE, *(Job(ranks, is_full=True) for ranks in (1, 2, 4, 8)))
def test_its_weights_match_one_process_on_the_combined_batch():
    example = runpy.run_path(str(EXAMPLE))
    check_weights_against_one_process(example, example["bundled_digits"]()[0], tolerance=1e-9)


@pytest.fixture
def bars(tmp_path):
    """MNIST-format files, under all the usual names. The label says which row is lit."""
    labels = torch.arange(120) % 3
    images = torch.zeros(120, 9, 7, dtype=torch.long)
    images[torch.arange(120), 4 * labels] = 255
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(labels))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(images[1:8]))
    (tmp_path / "t10k-labels.idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels[1:8])))
    return tmp_path


def test_it_learns_from_mnist_format_files(bars):
    command = launch.python_on(2, EXAMPLE, "--data", bars, "--batch-size", 15, "--epochs", 5)
    assert accuracy_in(launch.succeed(command)) == 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no file train-labels-idx1-ubyte"),
        (b"0,1,2\n", "not an MNIST-format file"),
        (idx(torch.zeros(120, dtype=torch.long))[:-1], "should hold 120 values, but has 119"),
        (gzip.compress(b"x" * 99)[:-9], "is damaged"),
        (idx(torch.zeros(7, dtype=torch.long)), "120 train images and 7 labels"),
    ],
    ids=["missing", "text", "short", "damaged", "mismatched"],
)
def test_a_bad_file_is_named(bars, content, message):
    labels = bars / "train-labels-idx1-ubyte"
    labels.unlink()
    if content is not None:
        labels.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(EXAMPLE))["mnist_split"](bars, "train")
