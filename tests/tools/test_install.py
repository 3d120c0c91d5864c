"""The ways in which users get Roundel."""

import filecmp
import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import roundel._core
from roundel._extras import OLDEST
from support import launch


def code_block(page, language):
    text = (launch.ROOT / page).read_text()
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def configure(build, *options, **variables):
    return launch.run(["meson", "setup", build, launch.ROOT, *options], variables)


def run_against_the_installed_library(source, ranks, tmp_path):
    # tools/test has built this already.
    build = launch.ROOT / "build/cpp"
    launch.succeed(["meson", "install", "-C", build, "--quiet", "--destdir", tmp_path])
    package = next(tmp_path.rglob("roundel.pc"))
    prefix = f"--define-variable=prefix={tmp_path}/usr/local"
    query = ["pkg-config", "--cflags", "--libs"]
    flags = launch.succeed([*query, prefix, package]) + launch.succeed([*query, "eigen3"])
    launch.succeed(["c++", "-std=c++20", source, "-o", tmp_path / "program", *shlex.split(flags)])
    libraries = {"LD_LIBRARY_PATH": str(package.parents[1])}
    command = tmp_path / "usr/local/bin/roundel", "run", "-np", ranks, tmp_path / "program"
    return launch.succeed(command, libraries)


def test_the_manuals_cpp_program_builds_against_the_installed_library(tmp_path):
    source = tmp_path / "mean.cpp"
    source.write_text(code_block("docs/cpp.md", "cpp"))
    assert run_against_the_installed_library(source, 3, tmp_path) == "[0] 1 3\n"


def test_the_cpp_objective_finds_the_fit_of_scikit_learn(tmp_path):
    output = run_against_the_installed_library(launch.ROOT / "examples/objective.cpp", 3, tmp_path)
    t = np.arange(2000)
    features = np.stack([np.sin(t), np.cos(0.37 * t), np.ones(len(t))], 1)
    signs = np.sign(features @ [2, -1, 0.5] + 3 * np.sin(1.7 * t))
    fit = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-12).fit(features, signs)
    found = np.array(output.split(" at ")[1].split(), float)
    np.testing.assert_allclose(found, fit.coef_[0], rtol=1e-6)


def test_the_cpp_network_trains_on_three_ranks_as_pytorch_does_in_one_process(tmp_path):
    source = launch.ROOT / "examples/train_network.cpp"
    output = run_against_the_installed_library(source, 3, tmp_path)
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    for layer in model[::2]:
        numbers = torch.arange(1, layer.weight.numel() + 1).double()
        layer.weight.data = numbers.square().sin().view(layer.in_features, -1).T
        nn.init.zeros_(layer.bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for numbers in torch.arange(300 * 120).double().split(120):
        points = torch.stack([numbers.sin(), (1.7 * numbers).cos()], 1)
        signs = (points.square().sum(1) - 1).sign()
        optimizer.zero_grad()
        loss = nn.functional.soft_margin_loss(model(points)[:, 0], signs)
        loss.backward()
        optimizer.step()
    found = np.array(re.findall(r" (-?\d\.\S+)", output), float)
    np.testing.assert_allclose(found, [loss.item(), *model[2].weight.detach()[0]], rtol=1e-9)


@pytest.mark.parametrize("package", ["lightning", "fastai", "tensorflow", "keras", "jax"])
def test_an_integration_without_its_package_says_what_to_install(package):
    source = f"import sys; sys.modules['{package}'] = None; import roundel.{package}"
    assert f"pip install {package}" in launch.run([sys.executable, "-c", source]).stdout


def test_a_framework_that_is_too_old_is_refused(tmp_path):
    (tmp_path / "keras-2.15.0.dist-info").mkdir()
    (tmp_path / "keras-2.15.0.dist-info/METADATA").write_text("Name: keras\nVersion: 2.15.0\n")
    output = launch.run([sys.executable, "-c", "import roundel.keras"], cwd=tmp_path).stdout
    assert "ImportError: keras 2.15.0 is too old; Roundel needs 3." in output


def test_the_manuals_function_runs_on_two_ranks():
    source = code_block("docs/launcher.md", "python")
    assert launch.succeed([sys.executable, "-c", source]) == "[1.0, 1.0]\n"


def test_missing_system_libraries_are_named_together(tmp_path):
    finished = configure(tmp_path / "build", PKG_CONFIG_LIBDIR=str(tmp_path), CMAKE="false")
    assert finished.returncode != 0
    assert "apt-get install libhwy-dev libfmt-dev libeigen3-dev" in finished.stdout


def test_an_unusable_nvcc_gives_a_cpu_build_unless_cuda_is_asked_for(tmp_path):
    finished = configure(tmp_path / "auto", CUDACXX="false")
    assert finished.returncode == 0
    assert "Building for CPUs only: " in finished.stdout
    finished = configure(tmp_path / "enabled", "-Dcuda=enabled", CUDACXX="false")
    assert finished.returncode != 0
    assert "false does not work here" in finished.stdout


def test_an_architecture_that_nvcc_lacks_is_refused(tmp_path):
    finished = configure(tmp_path, "-Dgpu_architectures=90,12")
    assert finished.returncode != 0
    assert "gpu_architectures has 12, but" in finished.stdout


def test_the_wheel_has_the_kernels_and_keeps_cuda_to_itself():
    module = roundel._core.__file__
    assert ".nv_fatbin" in launch.succeed(["readelf", "--sections", module])
    assert not re.search("cuda|nccl", launch.succeed(["readelf", "--dynamic", module]))
    assert not re.search(r" _*(cuda|nccl)[A-Z]", launch.succeed(["nm", "--dynamic", module]))


def test_the_check_against_the_real_nccl_was_built():
    # Meson leaves it out where there is no nccl.h, and PyTorch's wheel brings one.
    assert "Status: SUCCESS" in launch.succeed([launch.ROOT / "build/cpp/tests/nccl_abi_tests"])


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
def test_it_installs_without_root_as_the_manual_says(tmp_path):
    page = (launch.ROOT / "docs/clusters.md").read_text().replace("\\\n", "")
    packages = shlex.split(re.search("conda create .* conda-forge (.*)", page)[1])
    prefix = tmp_path / "env"
    launch.create_conda_environment(prefix, *packages)
    inside = launch.find_conda(), "run", "-p", prefix
    bare = launch.unaided(PATH=os.defpath, VIRTUAL_ENV=None, CUDACXX="false")
    launch.succeed([*inside, "pip", "install", launch.ROOT], bare, timeout=1200)
    assert "sums correct" in launch.succeed([*inside, "roundel", "doctor", "-np", 2], bare)


@pytest.mark.full
def test_it_builds_with_cuda_12_for_the_v100(tmp_path):
    prefix, build = tmp_path / "cuda", tmp_path / "build"
    launch.create_conda_environment(
        prefix, "cuda-version=12.4", "cuda-nvcc-impl", "cuda-cudart-static"
    )
    finished = configure(
        build, "-Dcuda=enabled", "-Dwerror=true", "-Dunity=off", CUDACXX=f"{prefix}/bin/nvcc"
    )
    assert re.search("GPU architectures *: 60,70,75,80,90\n", finished.stdout), finished.stdout
    launch.succeed(["ninja", "-k0", "-C", build], timeout=2400)  # each file by itself, for once
    launch.succeed(["meson", "test", "-C", build, "NCCL interface"], timeout=1200)


def install_the_same_wheel(prefix, *packages):
    pip = prefix / "bin/python", "-m", "pip"
    launch.succeed(
        [*pip, "install", *launch.build_wheels(prefix), "pytest", *packages], timeout=900
    )
    module = Path(roundel._core.__file__)
    assert filecmp.cmp(next(prefix.rglob(f"roundel/{module.name}")), module, shallow=False)


@pytest.mark.full
def test_the_same_wheel_passes_the_pytorch_tests_on_the_oldest_supported_release(tmp_path):
    prefix, version = tmp_path / "env", "python={}.{}".format(*sys.version_info)
    launch.create_conda_environment(prefix, version, "pytorch=2.1.*=cpu*", "numpy<2", "pip")
    python = prefix / "bin/python"
    install_the_same_wheel(prefix, "hypothesis", "mpi4py")

    tests = "tests/bindings/torch", "tests/bindings/test_objective.py", "tests/bindings/horovod"
    # FSDP2 came with 2.6, and the simulated GPU plays a current PyTorch. So do the
    # libraries that the tests with that word in their name use. The takeover needs 2.5.
    simulated = (f"--ignore=tests/bindings/torch/test_{name}.py" for name in ("gpu", "graphs"))
    recent = "fully_shard", "library", "foreign_suites", "stock_scripts", "takeover"
    selection = "-m", "not full", "-k", " and ".join(f"not {word}" for word in recent), *simulated
    command = python, "-m", "pytest", "-q", *selection, *tests
    launch.succeed(command, timeout=1800, cwd=launch.ROOT)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_the_same_wheel_passes_on_the_oldest_of_the_other_frameworks(backend, tmp_path):
    packages = {"tensorflow": ["tensorflow-cpu=={}.{}.1"], "jax": ["jax=={}.{}.0", "optax"]}[
        backend
    ]
    pins = [package.format(*OLDEST[backend]) for package in packages]
    pins.append("keras=={}.{}.0".format(*OLDEST["keras"]))
    launch.succeed([sys.executable, "-m", "venv", tmp_path])
    install_the_same_wheel(tmp_path, *pins, "scikit-learn")
    cases = f"tests/bindings/{backend}", "tests/bindings/keras", "-k", f"2-{backend}"
    launch.succeed(
        [tmp_path / "bin/python", "-m", "pytest", "-q", *cases], timeout=900, cwd=launch.ROOT
    )
