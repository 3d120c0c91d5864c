"""Runs the cases in this folder. Only the ranks import TensorFlow, Keras and JAX."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from support import launch
from support.ranks import Job, run_modules

CASES = {"tensorflow": ("tensorflow", "keras"), "jax": ("jax", "keras"), "torch": ("keras",)}
# With one thread, a kernel that waited in the executor would deadlock.
ONE_THREAD = "TF_NUM_INTEROP_THREADS=1 TF_NUM_INTRAOP_THREADS=1"
QUICK_JIT = "JAX_DISABLE_MOST_OPTIMIZATIONS=1"


@pytest.mark.parametrize("backend", CASES)
@pytest.mark.parametrize(
    ("slots", "settings"),
    [
        pytest.param(2, f"{ONE_THREAD} {QUICK_JIT} ROUNDEL_BUCKET_SIZE=16", id="2"),
        pytest.param(3, "TF_NUM_INTEROP_THREADS=4", id="3", marks=pytest.mark.full),
        pytest.param((2, 1), "", id="hosts", marks=pytest.mark.full),
    ],
)
def test_the_cases(backend, slots, settings):
    launch.need(isinstance(slots, int) or launch.can_pretend_hosts(), "Open MPI 4")
    job = Job(slots, f"KERAS_BACKEND={backend} {settings}", is_shared=True)
    run_modules(job, *(f"bindings.frameworks.{name}_cases" for name in CASES[backend]))


def test_our_declarations_match_the_real_headers():
    folders = [
        Path(importlib.util.find_spec(name).origin).parent for name in ("jaxlib", "tensorflow")
    ]
    includes = [f"-isystem{folder}/include" for folder in folders]
    source = Path(__file__).with_name("abi.cpp")
    launch.succeed(["c++", "-std=c++20", "-fsyntax-only", f"-I{launch.ROOT}", *includes, source])


DEADLOCKS = {
    "tensorflow": "import tensorflow as tf; compiled = tf.function",
    "jax": "import jax; compiled = jax.jit",
}


@pytest.mark.parametrize("framework", DEADLOCKS)
def test_a_deadlock_inside_a_compiled_function_is_explained(framework, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        f"{DEADLOCKS[framework]}; import roundel.{framework} as hvd; hvd.init()\n"
        "print(compiled(lambda: hvd.allreduce(1.0, name=['loss', 'accuracy'][hvd.rank()]))())\n"
    )
    command = launch.ROUNDEL, "run", "-np", 2, sys.executable, script
    finished = launch.run(command, {"ROUNDEL_DEADLOCK_SECONDS": 1})
    assert finished.returncode != 0
    for words in "deadlock", "'loss'", "'accuracy'", "train.py:2":
        assert words in finished.stdout


@pytest.mark.full
def test_an_error_of_jax_that_nobody_has_read_fails_the_job():
    source = (
        "import jax, roundel.jax as hvd; hvd.init()\n"
        "jax.jit(lambda x: hvd.allreduce(x @ x))(jax.numpy.eye(400 + hvd.rank()))"
    )
    finished = launch.run(launch.python_on(2, "-c", source))
    assert finished.returncode != 0
    assert "has failed with jax.errors.JaxRuntimeError" in finished.stdout


@pytest.mark.full
@pytest.mark.parametrize("framework", ["tensorflow", "keras", "jax"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_example_runs_as_a_script(framework, ranks):
    script = launch.ROOT / f"examples/{framework}_digits.py"
    output = launch.succeed([launch.ROUNDEL, "run", "-np", ranks, sys.executable, script])
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) > 80
