"""Data and assertions that the tests of TensorFlow, Keras and JAX share."""

import contextlib
import runpy
import warnings

import numpy as np

import roundel.numpy as hvd
from support import launch

DTYPES = "uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
DTYPES = [*DTYPES.split(), "complex64", "complex128"]


def values(rank, *shape, dtype="float32"):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) % 5 + rank + 1).astype(dtype)


def everyones(*shape, dtype="float32"):
    return np.stack([values(rank, *shape, dtype=dtype) for rank in range(hvd.size())])


def batch(rank, step, rows=4):
    random = np.random.default_rng([rank, step])
    inputs = random.normal(size=(rows, 3)).astype("float32")
    return inputs, random.normal(size=(rows, 2)).astype("float32")


def combined(step, make=batch):
    return tuple(
        map(np.concatenate, zip(*(make(rank, step) for rank in range(hvd.size())), strict=True))
    )


def assert_equal(found, expected):
    np.testing.assert_array_equal(
        np.asarray(found),
        expected,
        strict=np.ndim(expected) > 0 and isinstance(expected, np.ndarray),
    )


def assert_close(found, expected, tolerance=1e-5):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(one), np.asarray(other), tolerance, tolerance)


def assert_same_everywhere(arrays):
    assert len({*hvd.allgather_object(tuple(np.asarray(one).tobytes() for one in arrays))}) == 1


def assert_trained_as(found, expected, tolerance=1e-5):
    assert_close(found, expected, tolerance)
    assert_same_everywhere(found)


def example(framework):
    """The globals of that framework's example."""
    return runpy.run_path(str(launch.ROOT / f"examples/{framework}_digits.py"))


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


@contextlib.contextmanager
def all_but_the_first():
    """A process set, which on two ranks has one member."""
    process_set = hvd.add_process_set(range(1, hvd.size()))
    yield process_set
    hvd.remove_process_set(process_set)
