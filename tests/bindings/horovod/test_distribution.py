"""roundel-horovod: what it holds, and its ways to start a job."""

import ast
import importlib.metadata
import signal
import sys

import pytest

import horovod
import horovod.torch
import roundel.torch
from roundel._horovod import torch as with_horovods_gradients
from roundel._horovod import torch_elastic as with_horovods_resets
from support import launch

HOROVODRUN = launch.ROUNDEL.with_name("horovodrun")
SOURCES = launch.ROOT / "bindings/horovod/horovod"


def test_it_has_every_name_of_roundel_torch_and_nothing_but_aliases():
    for alias, ours in (
        (horovod.torch, roundel.torch),
        (horovod.torch.elastic, roundel.torch.elastic),
    ):
        for name in {*ours.__all__} - {"elastic"}:
            overrides = with_horovods_gradients, with_horovods_resets
            source = next((one for one in overrides if name in one.__all__), ours)
            assert getattr(alias, name) is getattr(source, name)
    nodes = [
        node for path in SOURCES.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    assert ast.ImportFrom in map(type, nodes)
    assert not {ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.Call, ast.If} & set(map(type, nodes))


def test_tracebacks_have_horovods_name_for_the_error_only_once_horovod_is_imported():
    for module, name in ("roundel", "CollectiveError"), ("horovod", "HorovodInternalError"):
        program = f"import {module}, roundel.numpy as hvd; raise hvd.HorovodInternalError('why')"
        assert launch.run([sys.executable, "-c", program]).stdout.endswith(f".{name}: why\n")


def test_roundel_alone_has_nothing_by_horovods_names():
    def tops(distribution):
        files = importlib.metadata.files(distribution)
        return {file.parts[0] for file in files} | {file.name for file in files}

    assert {"horovod", "horovodrun"} <= tops("roundel-horovod")
    assert not {"horovod", "horovodrun"} & tops("roundel")
    assert importlib.metadata.requires("roundel-horovod") == [f"roundel=={roundel.__version__}"]


def test_horovodrun_becomes_the_launcher():
    assert launch.succeed([HOROVODRUN, "--version"]) == "0.28.1\n"
    assert "[X] PyTorch" in launch.succeed([HOROVODRUN, "--check-build"])
    script = 'echo "$0"; grep SigIgn /proc/self/status; exit 7'
    finished = launch.run([HOROVODRUN, "-np", 1, "-H", "localhost:1", "sh", "-c", script, "a $b"])
    word, ignored = launch.by_rank(finished.stdout)[0]
    assert (finished.returncode, word) == (7, "a $b")
    assert not int(ignored.split()[1], 16) >> (signal.SIGPIPE - 1) & 1


def test_run_takes_horovods_arguments(tmp_path):
    def job(base, *, power):
        import os

        import roundel.numpy as hvd

        hvd.init()
        print("here")
        return (base + hvd.rank()) ** power, os.environ.get("THROUGH_WRAPPER")

    assert horovod.run(job, (2,), {"power": 2}) == [(4, None)]
    wrapper = tmp_path / "python"
    launch.write_program(wrapper, f'THROUGH_WRAPPER=yes exec {sys.executable} "$@"')
    with pytest.deprecated_call(match="np is deprecated; pass num_proc"):
        results = horovod.run(
            job,
            [2],
            {"power": 3},
            np=2,
            hosts="localhost:2",
            start_timeout=100,
            disable_cache=True,
            output_filename=str(tmp_path / "a b"),
            use_gloo=True,
            network_interfaces=["lo"],
            executable=str(wrapper),
        )
    assert results == [(8, "yes"), (27, "yes")]
    assert (tmp_path / "a b/rank.1/stdout").read_text() == "here\n"

    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        horovod.run(lambda: 1 / 0)
    for options in {"hosts": "a:1", "hostfile": "b"}, {"use_gloo": True, "use_mpi": True}:
        with pytest.raises(ValueError, match="not both"):
            horovod.run(print, **options)
