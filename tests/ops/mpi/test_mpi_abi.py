"""Our declarations of MPI, against each family's own header."""

import shutil
from pathlib import Path

import pytest

from support import launch


@pytest.mark.parametrize("family", ["openmpi", pytest.param("mpich", marks=pytest.mark.external)])
def test_the_constants_and_the_layouts_are_the_headers(family, tmp_path):
    compiler = f"mpicxx.{family}"
    launch.need(shutil.which(compiler), f"Debian's lib{family}-dev")
    source, program = Path(__file__).with_name("abi.cpp"), tmp_path / "abi"
    launch.succeed([compiler, "-std=c++20", f"-I{launch.ROOT}", source, "-o", program])
    assert launch.run([program]).returncode == 0
