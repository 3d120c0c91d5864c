import gzip
import re
import runpy
import struct
import sys

import pytest
import torch

import roundel.torch as hvd
from support import launch
from support.launch import EXAMPLE
from support.ranks import THREE, Job, on
from support.training import assert_same_on_all_ranks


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
    assert "warning" not in output
    assert accuracy_in(output) >= 97
    assert output.count("  0%|          | 0/") == 1


@on(THREE, *(Job(ranks, is_full=True) for ranks in (1, 2, 4, 8)))
def test_its_weights_match_one_process_on_the_combined_batch():
    example = runpy.run_path(str(EXAMPLE))
    images, labels = example["bundled_digits"]()[0]
    images = images.double()  # in float32, Adam magnifies rounding until it hides real errors
    torch.manual_seed(hvd.rank())
    model = example["make_model"](10).double()
    example["train"](model, (images, labels), epochs=1, batch_size=100)

    torch.manual_seed(0)
    expected = example["make_model"](10).double()
    optimizer = torch.optim.Adam(expected.parameters(), lr=example["LEARNING_RATE"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 14)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    for batch in order[:1400].split(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(expected(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict(), rtol=0, atol=1e-9)
    assert_same_on_all_ranks(model.parameters())


def idx(tensor):
    header = bytes([0, 0, 8, tensor.dim()]) + struct.pack(f">{tensor.dim()}I", *tensor.shape)
    return header + bytes(tensor.flatten().tolist())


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
