"""TensorFlow's kernel and XLA's custom call, which run a collective inside a graph."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from support import launch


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
