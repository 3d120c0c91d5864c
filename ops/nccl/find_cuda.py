"""Finds a working CUDA toolkit for meson.build, wherever apt, conda, pip or NVIDIA put it.

Arguments are the architectures wanted, if not the default ones. It prints nvcc, the include folder,
the static runtime and the architectures, a line each, or fails with the reason.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

# Code compiled for one of these runs on every later GPU of the same major number.
DEFAULT_ARCHITECTURES = ["60", "70", "75", "80", "90", "100", "120"]


def find_nvcc() -> str:
    if chosen := os.environ.get("CUDACXX"):
        return shutil.which(chosen) or sys.exit(f"CUDACXX is {chosen}, which is not a program")
    folders = [
        *(f"{os.environ[name]}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ),
        *os.get_exec_path(),
        f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin",
        "/usr/local/cuda/bin",
    ]
    return shutil.which("nvcc", path=os.pathsep.join(folders)) or sys.exit(
        "nvcc was not found. Install the CUDA Toolkit, or conda-forge's cuda-nvcc, or PyPI's "
        "cuda-toolkit[nvcc,cudart,cccl]; or name an nvcc in CUDACXX"
    )


def output_of(*command: str) -> str:
    finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if finished.returncode != 0:
        sys.exit(f"{command[0]} does not work here:\n{finished.stdout[-2000:]}")
    return finished.stdout


def choose_architectures(nvcc: str, wanted: list[str]) -> list[str]:
    known = re.findall(r"sm_(\d+)\b", output_of(nvcc, "--list-gpu-code"))
    if unknown := [architecture for architecture in wanted if architecture not in known]:
        sys.exit(
            f"gpu_architectures has {', '.join(unknown)}, but {nvcc} compiles only for "
            f"{', '.join(known)}. GPUs older than 75, such as the V100, need CUDA 12"
        )
    return sorted(set(wanted) or set(DEFAULT_ARCHITECTURES) & set(known), key=int)


def main() -> None:
    nvcc = find_nvcc()
    release = re.search(r"release (\d+)", output_of(nvcc, "--version"))
    if release is None or int(release[1]) < 12:
        sys.exit(f"{nvcc} is older than CUDA 12; name a newer nvcc in CUDACXX")
    architectures = choose_architectures(nvcc, [re.sub(r"sm_|\.", "", one) for one in sys.argv[1:]])

    with tempfile.TemporaryDirectory() as scratch:
        source, needs = Path(scratch, "trial.cu"), Path(scratch, "trial.d")
        source.write_text("#include <cuda.h>\n__global__ void trial() {}\n")
        files = ["-MD", "-MF", str(needs), "-o", f"{scratch}/trial.o", str(source)]
        output_of(nvcc, "-allow-unsupported-compiler", "-c", *files)
        # In a dependency file, a space within a path is escaped.
        headers = re.findall(r"(?:\\ |\S)+/cuda_runtime_api\.h", needs.read_text())
    include = Path(headers[0].replace("\\ ", " ")).parent.resolve()

    for folder in ("lib64", "lib", f"lib/{sysconfig.get_config_var('MULTIARCH')}"):
        if (runtime := include.parent / folder / "libcudart_static.a").exists():
            print(nvcc, include, runtime, ",".join(architectures), sep="\n")
            return
    sys.exit(f"{include.parent} has no libcudart_static.a; with conda, install cuda-cudart-static")


main()
