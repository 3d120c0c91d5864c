"""Turns one rank's logs into those of all ranks, from the metrics' own totals and counts."""

import zlib
from typing import Any

import keras
import numpy as np

from roundel import _callers
from roundel._compat.keras import metric_values_of, output_loss_names, sample_count_of
from roundel._process_sets import ProcessSet
from roundel.keras import _roll_call, _weights
from roundel.keras._backends import BACKEND
from roundel.keras._peers import Peers
from roundel.keras._weights import on_host

Logs = dict[str, Any]
Arrays = list[np.ndarray[Any, Any]]

_ROUNDING = 1e-5  # by which sums of the same numbers may differ, in another order or on a GPU


def of_training(peers: Peers, logs: Logs) -> Logs:
    own = _state_of(peers.model)
    return _combined(peers, logs, own, [*peers.gather(own, "metrics").values()])


def of_validation(peers: Peers, logs: Logs | None) -> Logs:
    """A rank that has not validated passes None. Data that several ranks hold counts once."""
    own = None if logs is None else _state_of(peers.model)
    states: list[Arrays] = []
    for state in filter(None, peers.gather(own, "metrics").values()):
        if not any(_are_close(state, other) for other in states):
            states.append(state)
    return _combined(peers, logs or {}, own, states)


def of_evaluation(peers: Peers, logs: Logs) -> Logs:
    """`of_validation`, if every rank has come to the same call, with the same weights."""
    # The others may be in a compiled step of the program's own, where a roll call cannot see them.
    if any(replica.is_in_own_loop for replica in peers.replicas):
        return logs
    if not _roll_call.are_all_here(peers.process_set):
        return logs
    checksum = 0
    for weight in _weights.all_but(peers.local_keys(), peers.model.weights):
        checksum = zlib.crc32(on_host(weight).tobytes(), checksum)
    # One rank's call of its own would otherwise be paired with the others' next one.
    lines = tuple(line for _, line in _callers.program_lines())
    is_one_call = len(set(peers.gather((lines, checksum), "evaluate.call").values())) == 1
    return of_validation(peers, logs) if is_one_call else logs


def mean_of(logs: Logs, weight: float, name: str, process_set: ProcessSet) -> Logs:
    """The weighted mean of each logged number, over the ranks that have it."""
    everyone = _weights.gather_by_rank((_numbers_in(logs), weight), name, process_set).values()
    means = {}
    for key in dict.fromkeys(key for numbers, _ in everyone for key in numbers):
        values = [numbers[key] for numbers, _ in everyone if key in numbers]
        weights = [weight for numbers, weight in everyone if key in numbers]
        mean = values[0]
        if not all(np.array_equal(mean, value) for value in values):
            mean = np.average(np.array(values, np.float64), 0, weights)
        means[key] = mean if mean.ndim else float(mean)
    return means


def samples_seen(model: Any) -> float:
    """How many samples this rank's metrics cover, or 1 if the model's own step has not counted."""
    pairs = zip(model.metrics_variables, metric_values_of(model), strict=True)
    counts = [value for variable, value in pairs if variable is sample_count_of(model)]
    return max([1.0, *(float(on_host(count)) for count in counts)])


def _combined(peers: Peers, logs: Logs, own: Arrays | None, states: list[Arrays]) -> Logs:
    """Replace each log that is a metric's result. Any other, with no totals to add, is averaged."""
    model, logs = peers.model, _flat(logs)
    shapes = [[array.shape for array in state] for state in states]
    if any(one != shapes[0] for one in shapes):
        raise BACKEND.TENSORS.mismatch(
            f"the ranks' metrics have variables of different shapes: {shapes}. Every rank must "
            "compile the same metrics"
        )
    if own:
        by_variable = zip(model.metrics_variables, own, *states, strict=True)
        totals = [_total(one.aggregation, mine, values) for one, mine, *values in by_variable]
        logged, before, after = (
            _numbers_in(logs),
            _metric_results(model, own),
            _metric_results(model, totals),
        )
        # TensorFlow counts an output's loss by rows on some ranks, and by batches on any whose
        # batches vary in size. So those are left to be averaged.
        for key in (logged.keys() & before.keys()) - output_loss_names(model):
            if _are_close([logged[key]], [before[key]]):
                logs[key] = after[key]
    return logs | mean_of(logs, samples_seen(model), "metrics.results", peers.process_set)


def _total(aggregation: str, own: Any, values: Arrays) -> Any:
    """Combine one variable as it declares, which is by a sum unless its metric says otherwise."""
    if aggregation == "none":
        return own
    if aggregation == "only_first_replica":
        return values[0]
    total = np.sum(values, 0, np.int64 if own.dtype.kind in "biu" else np.float64)
    return np.asarray(total / len(values) if aggregation == "mean" else total).astype(own.dtype)


def _state_of(model: Any) -> Arrays:
    return [*map(on_host, metric_values_of(model))]


def _metric_results(model: Any, state: Arrays) -> Logs:
    with keras.StatelessScope(list(zip(model.metrics_variables, state, strict=True))):
        return _numbers_in(_flat(model.get_metrics_result()))


def _flat(logs: Logs) -> Logs:
    """As callbacks get them: a step of the model's own may log a dict of results under one key."""
    flat: Logs = {}
    for key, value in logs.items():
        flat |= _flat(value) if isinstance(value, dict) else {key: value}
    return flat


def _numbers_in(logs: Logs) -> Logs:
    arrays = {key: on_host(value) for key, value in logs.items()}
    # NumPy has no kind of its own for bfloat16.
    return {key: array for key, array in arrays.items() if array.dtype.kind in "biufV"}


def _are_close(ones: Arrays, others: Arrays) -> bool:
    return len(ones) == len(others) and all(
        one.shape == other.shape
        and np.allclose(one.astype(float), other.astype(float), _ROUNDING, 0, equal_nan=True)
        for one, other in zip(ones, others, strict=True)
    )
