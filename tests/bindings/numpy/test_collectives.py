"""roundel.numpy against NumPy itself. Every rank can work out every other's input."""

import functools
import threading
import warnings
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import roundel.numpy as hvd
from support.ranks import Job, on

TINY = "ROUNDEL_SHM_CHUNK_SIZE=256 ROUNDEL_MPI_CHUNK_SIZE=512"
TWO = Job(2, name="numpy")  # apart from PyTorch's, which NumPy programs do not import
JOBS = (
    Job(1, name="numpy"),
    TWO,
    Job(3, f"ROUNDEL_SHARED_MEMORY=0 {TINY}", name="mpi"),
    Job(8, is_full=True),
    Job((2, 1, 3), TINY),
)
REAL = [
    *["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"],
    "f2",
    "f4",
    "f8",
]
REAL.append(ml_dtypes.bfloat16)
ALL = [*REAL, "bool", "complex64", "complex128"]


def block(rank, shape, dtype):
    values = np.random.default_rng(rank).integers(0, 3, shape)
    return np.asarray(values * (1 + 2j) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def blocks(shape, dtype):
    return [block(rank, shape, dtype) for rank in range(hvd.size())]


def check(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, np.shape(expected))
    assert result.tobytes() == expected.tobytes()


@on(*JOBS)
def test_every_op_on_every_real_dtype():
    ops = {hvd.Sum: np.add, hvd.Min: np.minimum, hvd.Max: np.maximum, hvd.Product: np.multiply}
    for dtype in REAL:
        inputs = blocks((7, 43), dtype)
        for op, combine in ops.items():
            check(hvd.allreduce(inputs[hvd.rank()], op=op), functools.reduce(combine, inputs))
        mean = np.mean([one.astype("f8") for one in inputs], axis=0)
        result = hvd.allreduce(inputs[hvd.rank()])
        tolerance = 0 if result.dtype.kind in "iu" else float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(result.astype("f8"), mean.astype(dtype).astype("f8"), tolerance)


@on(*JOBS)
def test_an_average_fits_wherever_its_terms_do():
    rank, size = hvd.rank(), hvd.size()
    for dtype in "int64", "uint64":
        limits = np.iinfo(dtype)
        terms = [[limits.max - other**2, limits.min + other**2] for other in range(size)]
        means = [int(Fraction(sum(column), size)) for column in zip(*terms, strict=True)]
        check(hvd.allreduce(np.array(terms[rank], dtype)), np.array(means, dtype))
        check(hvd.reducescatter(np.array([terms[rank]] * size, dtype)), np.array([means], dtype))
    for dtype in "f2", "f4", "f8", ml_dtypes.bfloat16:
        limits = ml_dtypes.finfo(dtype)
        same = np.array([limits.max, limits.min, limits.smallest_normal], dtype)
        for mean in hvd.allreduce(same), hvd.reducescatter(np.stack([same] * size))[0]:
            np.testing.assert_allclose(mean.astype("f8"), same.astype("f8"), 2 * float(limits.eps))


@on(*JOBS)
def test_bool_and_complex():
    flags = blocks(50, "bool")
    check(hvd.allreduce(flags[hvd.rank()], op=hvd.Sum), np.any(flags, axis=0))
    check(hvd.allreduce(flags[hvd.rank()], op=hvd.Min), np.all(flags, axis=0))
    numbers = blocks(50, "complex64")
    check(hvd.allreduce(numbers[hvd.rank()], op=hvd.Sum), sum(numbers))
    np.testing.assert_allclose(hvd.allreduce(numbers[hvd.rank()]), np.mean(numbers, axis=0), 1e-6)


@on(*JOBS)
def test_scaling_truncates_integers_at_each_step():
    result = hvd.allreduce(
        np.array([5, -5]), op=hvd.Sum, prescale_factor=0.5, postscale_factor=1.25
    )
    assert result.tolist() == [int(2.5 * hvd.size()), -int(2.5 * hvd.size())]


@on(*JOBS)
def test_moving_collectives_on_every_dtype():
    rank, size = hvd.rank(), hvd.size()
    for dtype in ALL:
        check(hvd.broadcast(block(rank, (4, 5), dtype), size - 1), block(size - 1, (4, 5), dtype))
        ragged = [block(other, (9 * other, 3), dtype) for other in range(size)]
        check(hvd.allgather(ragged[rank]), np.concatenate(ragged))
        square = blocks((size, 40), dtype)
        check(hvd.alltoall(square[rank]), np.stack([one[rank] for one in square]))


@on(*JOBS)
def test_uneven_alltoall_and_reducescatter():
    rank, size = hvd.rank(), hvd.size()
    splits = [(rank + other) % 3 for other in range(size)]
    rows = np.repeat(100 * rank + np.arange(size), splits)
    received, counts = hvd.alltoall(np.append(rows, -1), splits)
    check(counts, np.array(splits, "int32"))
    check(received, np.repeat(100 * np.arange(size) + rank, splits))

    for count in 0, 1, 2 * size + 1:
        inputs = blocks((count, 33), "f4")
        expected = np.array_split(sum(inputs) * 2, size)[rank]
        check(hvd.reducescatter(inputs[rank], op=hvd.Sum, prescale_factor=2), expected)


@on(*JOBS)
def test_any_view_in_place_touches_only_its_own_elements():
    slices = st.builds(slice, st.none() | st.integers(0, 3), st.none(), st.sampled_from([1, 2, -1]))
    shapes = st.lists(st.integers(0, 6), max_size=4)

    @settings(
        derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.data())
    def run(data):
        shape = data.draw(shapes)
        cuts = [data.draw(slices) for _ in shape]
        order = data.draw(st.permutations(range(len(shape))))
        inputs = blocks(shape, "i4")
        whole = inputs[hvd.rank()].copy()
        expected = whole.copy()
        expected[(*cuts, ...)] = sum(one[(*cuts, ...)] for one in inputs)
        view = whole[(*cuts, ...)].transpose(order)
        check(hvd.allreduce(view, op=hvd.Sum), expected[(*cuts, ...)].transpose(order))
        assert hvd.allreduce_(view, op=hvd.Sum) is view
        check(whole, expected)

    run()


@on(*JOBS)
def test_inputs_that_are_not_plain_arrays():
    size = hvd.size()
    assert hvd.allreduce(2.5, op=hvd.Sum) == 2.5 * size
    assert hvd.allgather([hvd.rank()]).tolist() == list(range(size))
    check(hvd.allreduce(np.broadcast_to(1, (2, 3)), op=hvd.Sum), np.full((2, 3), size))
    records = np.ones(4, [("flag", "u4"), ("value", "c8")])
    check(hvd.allreduce(records["value"], op=hvd.Sum), np.full(4, size, "c8"))


@on(*JOBS)
def test_asynchronous_forms_match_by_name_in_any_order():
    rank, size = hvd.rank(), hvd.size()
    mine, total = np.full(size, float(rank)), np.full(size, float(sum(range(size))))
    calls = {
        hvd.allreduce_async: ([mine], {"op": hvd.Sum}, total),
        hvd.allreduce_async_: ([mine.copy()], {"op": hvd.Sum}, total),
        hvd.grouped_allreduce_async: ([[mine, mine]], {"op": hvd.Sum}, (total, total)),
        hvd.grouped_allreduce_async_: ([[mine.copy()]], {"op": hvd.Sum}, (total,)),
        hvd.broadcast_async: ([mine, 0], {}, np.zeros(size)),
        hvd.broadcast_async_: ([mine.copy(), 0], {}, np.zeros(size)),
        hvd.allgather_async: ([mine[:1]], {}, np.arange(size)),
        hvd.alltoall_async: ([mine], {}, (np.arange(size), np.ones(size))),
        hvd.reducescatter_async: ([mine], {"op": hvd.Sum}, total[:1]),
    }
    order = np.random.default_rng(rank).permutation(list(calls))
    handles = {call: call(*calls[call][0], name=call.__name__, **calls[call][1]) for call in order}
    while not all(map(hvd.poll, handles.values())):
        threading.Event().wait(0.001)
    for call, handle in handles.items():
        assert_array_equal(hvd.synchronize(handle), calls[call][2])
        assert hvd.synchronize(handle) is None
        with pytest.raises(ValueError, match="synchronized already"):
            hvd.poll(handle)


@on(*JOBS)
def test_groups_mix_shapes_and_dtypes():
    specs = [((), "f8"), ((0, 3), "i2"), ((5, 7), "f2"), (300, "f8")]
    group = [block(hvd.rank(), *spec) for spec in specs]
    results = hvd.grouped_allreduce(group, op=hvd.Sum)
    hvd.grouped_allreduce_(group, op=hvd.Sum)
    for result, changed, spec in zip(results, group, specs, strict=True):
        check(result, np.asarray(sum(blocks(*spec))))
        check(changed, result)
    assert hvd.grouped_allreduce([]) == []


@on(*JOBS[2:])
def test_overlapping_process_sets_from_threads():
    sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    results = {}

    def work(one):
        rank = np.array(hvd.rank())
        totals = {int(hvd.allreduce(rank, op=hvd.Sum, process_set=one)) for _ in range(100)}
        results[one] = totals, int(hvd.broadcast(rank, one.ranks[1], process_set=one))

    threads = [threading.Thread(target=work, args=[one]) for one in sets if one.included()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for one in sets:
        if one.included():
            assert results[one] == ({sum(one.ranks)}, one.ranks[1])
            assert one.ranks[one.rank()] == hvd.rank()
        else:
            with pytest.raises(ValueError, match=f"rank {hvd.rank()} is not in process set"):
                hvd.barrier(one)
        assert hvd.remove_process_set(one)
        assert one.size() is None
    with pytest.raises(TypeError, match="not registered"):
        hvd.barrier(sets[0])
    assert not hvd.remove_process_set(hvd.global_process_set)


@on(*JOBS[1:])
def test_disagreement_reaches_every_rank_and_changes_nothing():
    values = np.ones(4 if hvd.rank() == 1 else 3)
    with pytest.raises(hvd.HorovodInternalError, match=r"'bad'.*\[3\]; rank 1 sent float64\[4\]"):
        hvd.allreduce_(values, name="bad", op=hvd.Sum)
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 1 sent float64\[\*, 4\]"):
        hvd.allgather(values[None])
    with pytest.raises(hvd.HorovodInternalError, match=r"tensor 4 of 4: .* sent no such tensor"):
        hvd.grouped_allreduce_(values[:, None], op=hvd.Sum)
    assert (values == 1).all()
    assert hvd.allreduce(1, name="bad", op=hvd.Sum) == hvd.size()


@on(TWO)
def test_bad_arguments_say_what_is_wrong():
    ones = np.ones(3)
    frozen = np.ones(3)
    frozen.flags.writeable = False
    overlapping = np.lib.stride_tricks.as_strided(ones, (2, 3), (0, 8))
    for message, call in {
        "read-only": lambda: hvd.allreduce_(frozen),
        "buffer is read-only": lambda: hvd.broadcast_(frozen, 0),
        "expanded tensor": lambda: hvd.allreduce_(overlapping),
        "1 and 2 of the grouped call share": lambda: hvd.grouped_allreduce_([ones, ones[1:]]),
        "dtype <U1": lambda: hvd.allgather(np.array(["a"])),
        "dtype >f4": lambda: hvd.allreduce(ones.astype(">f4")),
        "dtype object": lambda: hvd.allreduce(ones.astype(object)),
        "bool tensor cannot be averaged": lambda: hvd.allreduce(ones > 0),
        "Sum or Average, not with Max": lambda: hvd.allreduce(ones * 1j, op=hvd.Max),
        "op is 6": lambda: hvd.allreduce(ones, op=6),
        "op is 256": lambda: hvd.allreduce(ones, op=256),
        "either op or average": lambda: hvd.allreduce(ones, True, op=hvd.Sum),
        "must be finite": lambda: hvd.allreduce(ones, prescale_factor=float("nan")),
        "root_rank is 2, but ranks go from 0 to 1": lambda: hvd.broadcast(ones, 2),
        "0-d": lambda: hvd.allgather(np.array(1)),
        "3 rows cannot be split evenly": lambda: hvd.alltoall(ones),
        "splits has 1 entries": lambda: hvd.alltoall(ones, [3]),
        "more than the 3 rows": lambda: hvd.alltoall(ones, [2, 2]),
        "must not be negative": lambda: hvd.alltoall(ones, [-1, 2]),
        "whole numbers": lambda: hvd.alltoall(ones, [1.5, 1.5]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    for message, call in {
        "only an array can be changed in place": lambda: hvd.allreduce_([1.0]),
        "average must be True or False, not 1": lambda: hvd.allreduce(ones, hvd.Sum),
        "op must be hvd.Average, .* but is 'sum'": lambda: hvd.allreduce(ones, op="sum"),
        "name must be a string, but is 1": lambda: hvd.reducescatter(ones, hvd.Sum),
        "root_rank must be a rank, but is None": lambda: hvd.broadcast(ones, None),
        "must be a list of ranks": lambda: hvd.add_process_set([2**40]),
        "pass the ProcessSet": lambda: hvd.remove_process_set([0]),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert hvd.allreduce(frozen, average=False).tolist() == [2, 2, 2]
    assert [(one.category, one.filename) for one in caught] == [(DeprecationWarning, __file__)]


@on(TWO)
def test_a_name_in_flight_is_refused():
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(1.0, name="once")
        with pytest.raises(ValueError, match=r"'once'.*already in flight"):
            hvd.allreduce_async(1.0, name="once")
    hvd.barrier()
    if hvd.rank() == 1:
        handle = hvd.allreduce_async(3.0, name="once")
    assert hvd.synchronize(handle) == 2


@on(Job(2, is_full=True), Job(2, "ROUNDEL_SHARED_MEMORY=0", is_full=True, name="mpi"))
def test_more_than_two_to_the_31_elements():
    count = 2**31 + 77
    marks = [0, 2**30, 2**31 - 1, 2**31, count - 1]
    values = np.ones(count, "u1")
    values[marks] = [10 * index + hvd.rank() for index in range(1, 6)]
    hvd.allreduce_(values, op=hvd.Sum)
    assert values[marks].tolist() == [21, 41, 61, 81, 101]
    assert values.sum(dtype="i8") == 2 * (count - 5) + 305

    values[marks] = hvd.rank()
    hvd.broadcast_(values, 1)
    gathered = hvd.allgather(values if hvd.rank() == 0 else np.array([9], "u1"))
    assert gathered[[*marks, count]].tolist() == [1, 1, 1, 1, 1, 9]
