"""The ways in which users get Roundel."""

import os
import re
import shlex
import shutil
import sys

import pytest

from support import launch


def code_block(page, language):
    text = (launch.ROOT / page).read_text()
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def test_the_manuals_cpp_program_builds_against_the_installed_library(tmp_path):
    # tools/test has built this already.
    build = launch.ROOT / "build/cpp"
    launch.succeed(["meson", "install", "-C", build, "--quiet", "--destdir", tmp_path])
    package = next(tmp_path.rglob("roundel.pc"))
    prefix = f"--define-variable=prefix={tmp_path}/usr/local"
    query = ["pkg-config", "--cflags", "--libs"]
    flags = launch.succeed([*query, prefix, package]) + launch.succeed([*query, "eigen3"])
    (tmp_path / "mean.cpp").write_text(code_block("docs/cpp.md", "cpp"))
    launch.succeed(
        ["c++", "-std=c++20", "mean.cpp", "-o", "mean", *shlex.split(flags)], cwd=tmp_path
    )
    libraries = {"LD_LIBRARY_PATH": str(package.parents[1])}
    assert launch.succeed(["mpirun", "-np", 3, tmp_path / "mean"], libraries) == "1 3\n"


def test_missing_system_libraries_are_named_together(tmp_path):
    nothing_installed = {"PKG_CONFIG_LIBDIR": str(tmp_path), "CMAKE": "false"}
    finished = launch.run(["meson", "setup", tmp_path / "build", launch.ROOT], nothing_installed)
    assert finished.returncode != 0
    assert "apt-get install libhwy-dev libspdlog-dev libfmt-dev" in finished.stdout


def test_the_installed_package_gives_a_type_checker_its_types(tmp_path):
    (tmp_path / "user.py").write_text(
        "import numpy as np\n"
        "import roundel.numpy as hvd\n"
        "handle: str = hvd.allreduce_async(np.ones(hvd.size()), op=hvd.Sum)\n"
    )
    output = launch.run([sys.executable, "-m", "mypy", "--strict", "user.py"], cwd=tmp_path).stdout
    assert 'expression has type "int", variable has type "str"' in output
    assert "Found 1 error" in output


@pytest.mark.full
def test_pip_installs_it_where_there_is_no_pytorch_or_cuda(tmp_path):
    launch.succeed([sys.executable, "-m", "venv", tmp_path])
    bare = {"PATH": os.defpath}
    launch.succeed([tmp_path / "bin/pip", "install", launch.ROOT], bare, timeout=1200)
    source = "import roundel.numpy as r; r.init(); assert r.allreduce(1, op=r.Sum) == 2"
    launch.succeed(["mpirun", "-np", 2, tmp_path / "bin/python", "-c", source])


@pytest.mark.full
def test_the_pytorch_tests_pass_on_the_oldest_supported_release(tmp_path):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    assert conda, "PyTorch 2.1 comes from conda-forge, which needs micromamba, mamba or conda"
    prefix = tmp_path / "env"
    packages = "python=3.11", "pytorch=2.1.*=cpu*", "numpy<2", "pip"
    launch.succeed(
        [conda, "create", "-y", "-p", prefix, "-c", "conda-forge", *packages], None, 1200
    )
    python = prefix / "bin/python"
    launch.succeed([python, "-m", "pip", "install", launch.ROOT, "pytest"], timeout=1200)
    tests = "tests/bindings/test_torch.py", "tests/bindings/test_optimizer.py"
    launch.succeed([python, "-m", "pytest", "-q", *tests], timeout=1200, cwd=launch.ROOT)
