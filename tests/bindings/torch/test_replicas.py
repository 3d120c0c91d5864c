"""The checksums by which ranks compare their weights, and what a comparison sends."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from roundel import _core
from roundel.torch import _checksum
from roundel.torch._checksum import checksums_of
from support.ranks import THREE, on
from support.training import raises, sgd

DTYPES = torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_checksum, "_CPU_WORDS", 8)


def noise(dtype, *shape):
    size = torch.empty(0, dtype=dtype).element_size()
    generator = torch.Generator().manual_seed(0)
    octets = torch.randint(256, [*shape[:-1], shape[-1] * size], generator=generator)
    return octets.to(torch.uint8).view(dtype)


def assert_all_differ(tensors):
    assert len(set(checksums_of(tensors))) == len(tensors)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_flipped_bit_gives_another_checksum(dtype):
    tensors = [noise(dtype, 2, 9)]
    for place, bit in itertools.product(range(tensors[0].nbytes), range(8)):
        tensors.append(tensors[0].clone())
        tensors[-1].view(torch.uint8).view(-1)[place] ^= 1 << bit
    assert_all_differ(tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_so_does_every_swap_and_every_pair_of_changed_signs(dtype):
    tensors = [torch.arange(1, 21, dtype=dtype)]
    for one, other in itertools.combinations(range(20), 2):
        swapped, negated = tensors[0].clone(), tensors[0].clone()
        swapped[[one, other]] = swapped[[other, one]]
        negated[[one, other]] *= -1
        tensors += swapped, negated
    assert_all_differ(tensors)


def test_so_does_another_shape_or_dtype_of_the_same_bits():
    shapes = (), (1,), (0,), (0, 3), (2, 3), (3, 2)
    dtypes = torch.bool, torch.int32, torch.float32
    assert_all_differ([torch.zeros(shape, dtype=dtype) for shape in shapes for dtype in dtypes])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_checksum_depends_on_neither_the_layout_nor_the_other_tensors(dtype):
    image = noise(dtype, 2, 3, 4, 5)
    for view in (
        image.to(memory_format=torch.channels_last),
        image.permute(3, 1, 0, 2),
        image[1:, :, ::2, 1:],
        image[0, 0, 0, 1::5],
        image[0, 0, 0].expand(3, 5),
    ):
        dense = torch.empty(view.shape, dtype=dtype).copy_(view)
        assert checksums_of([view]) == checksums_of([image, dense])[1:]


@contextlib.contextmanager
def watching_traffic():
    """Yields the bytes that this rank gives each allgather, and the labels of what is broadcast."""
    gathered, labels = [], []
    with (
        mock.patch.object(_core, "allgather", wraps=_core.allgather) as allgather,
        mock.patch.object(_core, "broadcast", wraps=_core.broadcast) as broadcast,
    ):
        yield gathered, labels
    gathered += [len(call.args[0]) for call in allgather.call_args_list]
    labels += [label for call in broadcast.call_args_list for label in call.kwargs["labels"]]


@on(THREE)
def test_equal_weights_cost_a_few_bytes_and_only_those_that_differ_are_sent():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(64, 64, 5), nn.Linear(9, 9))
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), root_rank=0)
    with watching_traffic() as (gathered, labels):
        optimizer.step()
    assert (sum(gathered) <= 64, labels) == (True, [])

    threads = torch.get_num_threads()
    torch.set_num_threads(1 + hvd.rank() % 2)
    if hvd.rank() == 1:
        model.to(memory_format=torch.channels_last)
    with watching_traffic() as (gathered, labels):
        hvd.check_replicas(model)
    torch.set_num_threads(threads)
    assert (gathered, labels) == ([16], [])

    model[1].bias.data[4] += hvd.rank() == 2
    with (
        watching_traffic() as (_, labels),
        raises(r"'1.bias' on rank 2 differs .* by up to 1\. To"),
    ):
        hvd.check_replicas(model)
    assert labels == ["1.bias"]


@on(THREE)
def test_other_bits_of_the_same_numbers_pass_and_other_models_raise():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[0.0, float("nan")]]) * (-1) ** hvd.rank()
    hvd.check_replicas(model)
    with raises("some have 1 and others 2.*builds the same model"):
        hvd.check_replicas(nn.Linear(2, 2, bias=hvd.rank() == 1))
    model.weight.data = torch.zeros((1, 2) if hvd.rank() else (2, 1))
    with raises(r"'weight' float32\[2, ?1\]"):
        hvd.check_replicas(model)
