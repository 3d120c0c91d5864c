"""One rank of a job that times training steps in the framework that KERAS_BACKEND names."""

import hashlib
import importlib
import json
import sys
import time

import keras
import numpy as np

import roundel.keras as hvd
from benchmark.frameworks.workload import Way, with_keras


def _seconds(way: Way) -> float:
    hvd.barrier()
    started = time.perf_counter()
    way.run()
    return float(hvd.allreduce(time.perf_counter() - started, op=hvd.Max))


def _check_agreement(name: str, way: Way) -> None:
    if way.weights is not None:
        digest = hashlib.sha256(b"".join(np.asarray(one).tobytes() for one in way.weights()))
        if len(set(hvd.allgather_object(digest.digest()))) > 1:
            raise SystemExit(f"{name}: the weights differ between ranks")


def main(rounds: int) -> None:
    hvd.init()
    backend = keras.backend.backend()
    ways: dict[str, Way] = {}
    ratios: dict[str, tuple[str, str]] = {}
    if backend != "torch":  # whose own loop is a row of the table
        framework = importlib.import_module(f"benchmark.frameworks.on_{backend}")
        ways, ratios = framework.ways(), dict(framework.RATIOS)
    ways |= {"Keras alone": with_keras(False), "Keras": with_keras(True)}
    ratios[f"Step efficiency in Keras on {backend}"] = "Keras alone", "Keras"

    order, shuffler = list(ways), np.random.default_rng(0)
    warm_up = 2
    times = [
        {name: _seconds(ways[name]) for name in shuffler.permutation(order)}
        for _ in range(warm_up + rounds)
    ][warm_up:]
    for name, way in ways.items():
        _check_agreement(name, way)
    if hvd.rank() == 0:
        samples = {title: [one[a] / one[b] for one in times] for title, (a, b) in ratios.items()}
        print(json.dumps(samples))


main(int(sys.argv[1]))
