"""What nvcc makes of the kernels."""

import re
import sys

from support import launch

WIDE = r"{}\.global(\.nc)?\.(v2\.[ubf]64|v4\.[ubf]32)"


def test_every_batched_kernel_moves_16_bytes_at_a_time_and_none_spills(tmp_path):
    nvcc = launch.succeed([sys.executable, launch.ROOT / "ops/nccl/find_cuda.py"]).split("\n")[0]
    flags = "-std=c++17", "-O3", "--fmad=false", "-arch=sm_90", "-allow-unsupported-compiler"
    includes = f"-I{launch.ROOT}", f"-I{launch.ROOT}/ops/include"
    outputs = "-cubin", "-Xptxas=-v", "--keep", "--keep-dir", tmp_path, "-o", tmp_path / "cubin"
    source = launch.ROOT / "ops/nccl/kernels/entry_points.cu"
    report = launch.succeed([nvcc, *flags, *includes, *outputs, source])

    _, *kernels = (tmp_path / "entry_points.ptx").read_text().split(".entry ")
    batched = {kernel.split("(")[0]: kernel for kernel in kernels if "ConvertBatch" in kernel[:200]}
    assert all(any(kind in name for name in batched) for kind in ("Copy", "Pack", "Unpack", "Add"))
    for name, code in batched.items():
        assert re.search(WIDE.format("st"), code), name
        assert re.search(WIDE.format("ld"), code) or "Fill" in name, name
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert len(frames) >= len(kernels)
    assert set(frames) == {("0", "0")}
