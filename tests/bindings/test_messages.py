"""Roundel's own send and receive, for PyTorch and NumPy."""

import numpy as np
import pytest
import torch

import roundel.numpy
import roundel.torch as hvd
from support.ranks import ONE, THREE, TWO_HOSTS, on
from support.training import raises


@on(ONE, THREE, TWO_HOSTS)
def test_tensors_and_arrays_go_round_the_ranks():
    before, after = (hvd.rank() - 1) % hvd.size(), (hvd.rank() + 1) % hvd.size()
    for rows in 2, 600_000:
        sent = torch.arange(3 * rows).view(3, rows).t()
        sending = hvd.send_async(sent + hvd.rank(), after, tag=rows)
        array = np.empty((rows, 3), np.int64)
        assert roundel.numpy.recv(array, tag=rows) == before
        hvd.synchronize(sending)
        assert np.array_equal(array, sent.numpy() + before)

        tensor = torch.empty(3, rows, dtype=torch.int64).t()
        receiving = hvd.recv_async(tensor, after)
        roundel.numpy.send(array, before)
        assert hvd.synchronize(receiving) == after
        assert torch.equal(tensor, sent + hvd.rank())


@on(THREE)
def test_a_mistake_in_a_message_is_named():
    with pytest.raises(ValueError, match="send to rank 3: ranks go from 0 to 2"):
        hvd.send(torch.ones(1), 3)
    with pytest.raises(ValueError, match=r"src must be a whole number from 0 .* but is -1"):
        hvd.recv(torch.ones(1), -1)
    with pytest.raises(ValueError, match=r"tag must be a whole number from 0 .* but is 'a'"):
        hvd.send(torch.ones(1), 0, "a")
    with pytest.raises(ValueError, match="read-only"):
        roundel.numpy.recv(np.frombuffer(bytes(8)))
    if hvd.rank() < 2:
        with raises("rank 0 sends 1 element.* of float32, but rank 1 receives into 1 .* of int32"):
            hvd.recv(torch.ones(1).int(), 0) if hvd.rank() else hvd.send(torch.ones(1), 1)


@on(ONE)
def test_autograd_is_not_deceived_by_a_receive():
    weight = torch.ones(1, requires_grad=True)
    with pytest.raises(
        ValueError, match="cannot receive into the result of a recorded computation"
    ):
        hvd.recv(2 * weight)
    saved = torch.ones(1)
    product, sending = weight * saved, hvd.send_async(torch.zeros(1), 0)
    hvd.recv(saved)
    hvd.synchronize(sending)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
