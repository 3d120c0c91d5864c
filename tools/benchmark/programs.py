"""Builds the benchmark's programs in C++."""

import functools
import subprocess
from pathlib import Path

from benchmark.job import BUILD, HERE, ROOT


@functools.cache
def build_from_c(mpi: Path | None = None) -> str:
    """Builds from_c.cpp against the MPI in that folder, or else the system's."""
    if mpi is None:
        return _compile("mpicxx", "from_c", BUILD)
    return _compile("c++", "from_c", mpi, f"-I{mpi}/include", *_link("mpi", mpi / "lib"))


def build_from_cpp(library: Path | None) -> str:
    """Builds from_cpp.cpp against the libroundel.so in that folder, or else this checkout's."""
    includes = (f"-I{ROOT / part}/include" for part in ("ops", "runtime"))
    folder = library.resolve() if library else _build_roundel()
    return _compile("c++", "from_cpp", BUILD, *includes, *_link("roundel", folder))


@functools.cache
def build_simulated_cluster() -> str:
    """It links the runtime's own objects, so it is one of the tests' targets."""
    script = (
        'source "$0" && need_system_packages doctest-dev libsimgrid-dev && '
        "configure_cpp bench/simulated -Dcuda=disabled && "
        'ninja -C "$1" --quiet tests/simulated_cluster'
    )
    folder = BUILD / "simulated"
    subprocess.run(
        ["bash", "-c", script, ROOT / "tools/environment.sh", folder], stdout=2, check=True
    )
    return str(folder / "tests" / "simulated_cluster")


def _build_roundel() -> Path:
    # Not in the tests' folder, which needs doctest and nvcc.
    script = 'source "$0" && configure_cpp bench/cpp -Dcuda=auto -Dtests=false >&2'
    subprocess.run(["bash", "-c", script, ROOT / "tools/environment.sh"], check=True)
    build = ["meson", "compile", "-C", str(BUILD / "cpp"), "runtime/roundel:shared_library"]
    subprocess.run(build, stdout=2, check=True)
    return BUILD / "cpp" / "runtime"


def _link(library: str, folder: Path) -> list[str]:
    return [f"-L{folder}", f"-Wl,-rpath,{folder}", f"-l{library}"]


def _compile(compiler: str, name: str, folder: Path, *arguments: str) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    source, program = str(HERE / f"{name}.cpp"), str(folder / name)
    flags = "-std=c++20", "-O3", "-march=native"  # the floor is this very CPU's
    subprocess.run([compiler, *flags, source, "-o", program, *arguments], check=True)
    return program
