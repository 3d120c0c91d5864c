"""The wheel, the source archive and a git URL, each installed outside the checkout."""

import compileall
import os
import re
import shutil
import sys
import zipfile

import pytest

from support import launch

BARE = {"PATH": os.defpath, "PYTHONPATH": None, "VIRTUAL_ENV": None, "CUDACXX": "false"}
OF_THE_COMPILER = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|ld-linux")


def install(prefix, *sources):
    launch.succeed([sys.executable, "-m", "venv", prefix])
    launch.succeed([prefix / "bin/pip", "install", *sources], BARE, timeout=1200)
    return prefix


def binaries_in(prefix):
    return next(prefix.rglob("roundel/_core*.so")), *prefix.glob("bin/roundel*")


def assert_it_trains(prefix):
    launch.lend_packages(prefix)
    python, script = prefix / "bin/python", shutil.copy(launch.EXAMPLE, prefix)
    source = "import roundel._core; print(roundel._core.__file__)"
    assert launch.succeed([python, "-c", source], BARE, cwd=prefix).startswith(str(prefix))
    command = prefix / "bin/roundel", "run", "-np", 2, python, script, "--epochs", 10
    launch.assert_trained(launch.succeed(command, launch.unaided(**BARE), cwd=prefix), 2)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    # So that there is a __pycache__ for the wheel to leave out.
    assert compileall.compile_file(launch.ROOT / "bindings/roundel/__init__.py", quiet=1)
    return launch.build_wheels(tmp_path_factory.mktemp("wheels"))


def test_the_wheel_trains_and_needs_only_hwloc(wheels, tmp_path):
    assert not [name for name in zipfile.ZipFile(wheels[0]).namelist() if "__pycache__" in name]
    assert_it_trains(install(tmp_path, "--no-deps", *wheels))
    needed = {}
    for binary in binaries_in(tmp_path):
        dynamic = launch.succeed(["readelf", "--dynamic", binary])
        assert str(launch.ROOT) not in dynamic
        names = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
        extra = {name.split(".")[0] for name in names if not OF_THE_COMPILER.match(name)}
        needed[binary.name.split(".")[0]] = extra
    assert needed == {name: {"libhwloc"} for name in ("_core", "roundel", "roundel-doctor")}


@pytest.mark.full
def test_the_source_archive_installs_and_trains(tmp_path):
    source = "import mesonpy, sys; mesonpy.build_sdist(sys.argv[1])"
    launch.succeed([sys.executable, "-c", source, tmp_path], cwd=launch.ROOT)
    assert_it_trains(install(tmp_path / "env", *tmp_path.glob("roundel-*.tar.gz")))


@pytest.mark.full
def test_a_git_url_installs_where_there_is_no_pytorch_or_cuda(tmp_path):
    url = f"git+file://{launch.ROOT}"
    install(tmp_path, url, f"{url}#subdirectory=bindings/horovod")
    roundel, python = tmp_path / "bin/roundel", tmp_path / "bin/python"
    source = "import horovod, roundel.numpy as r; r.init(); assert r.allreduce(1, op=r.Sum) == 2"
    launch.succeed([roundel, "run", "-np", 2, python, "-c", source])
    assert "pip install lightning" in launch.run([python, "-c", "import roundel.lightning"]).stdout
    report = launch.succeed([roundel, "--check-build"])
    assert "PyTorch: it is not installed for" in report
    assert "NCCL: this Roundel was built without CUDA" in report
    source = "from roundel import _core; _core.init(); _core.choose_gpu()"
    assert "built without CUDA" in launch.run([python, "-c", source]).stdout
    assert_it_trains(tmp_path)
