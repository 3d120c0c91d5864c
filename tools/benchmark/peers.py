"""How each contender is found and started."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmark.rows import IN_C, ROWS, Collective, Training

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "bench"
DEFAULT_HOROVOD = BUILD / "horovod"
LAUNCH_TIMEOUT = 1800
WORKER = ["-m", "benchmark.worker"]


@dataclass(frozen=True)
class Contender:
    """One way to run one library. A library with several is credited with its best."""

    library: str
    launcher: str
    program: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    only: type = object  # the kind of row that it takes

    def arguments_for(self, keys: Sequence[str]) -> list[str]:
        rows = {key: ROWS[key] for key in keys if self.library in ("Roundel", *ROWS[key].peers)}
        if self.only is not Collective:
            return [key for key, row in rows.items() if isinstance(row, self.only)]
        # The program in C, which gets many tensors as one buffer.
        return [
            word
            for key, row in rows.items()
            if isinstance(row, Collective)
            for word in (key, row.call if self.library == "MPI" else "floor", str(sum(row.sizes)))
        ]

    def run(self, keys: Sequence[str], ranks: int, seconds: float) -> dict[str, float]:
        """Each row's median, on the rank for which it is highest."""
        arguments = self.arguments_for(keys)
        if not arguments:
            return {}
        with tempfile.TemporaryDirectory() as scratch:
            launch = [self.launcher, "-np", str(ranks), "-bind-to", "none", *self.program]
            finished = subprocess.run(
                [*launch, scratch, str(seconds), *arguments],
                env={**os.environ, "OMP_NUM_THREADS": "1", **self.environment},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=LAUNCH_TIMEOUT,
            )
            if finished.returncode != 0:
                sys.exit(f"{self.library} failed:\n{finished.stdout}")
            by_rank = [json.loads(Path(scratch, f"{r}.json").read_text()) for r in range(ranks)]
        return {key: max(statistics.median(one[key]) for one in by_rank) for key in by_rank[0]}


def find(library: str, horovod: Path) -> list[Contender] | str:
    """The ways to run a library, or why it is absent."""
    if library == "Roundel":
        return [Contender(library, "mpirun", [sys.executable, *WORKER, "roundel"])]
    if library == "Gloo":
        probe = "import torch.distributed as d; assert d.is_gloo_available()"
        if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode != 0:
            return "this PyTorch was built without it"
        return [Contender(library, "mpirun", [sys.executable, *WORKER, "gloo"])]
    if library in IN_C:
        if shutil.which("mpicxx") is None:
            return "there is no mpicxx to build it with"
        BUILD.mkdir(parents=True, exist_ok=True)
        program, source = str(BUILD / "from_c"), str(HERE / "from_c.cpp")
        flags = "-std=c++20", "-O3", "-march=native"  # the floor is this very CPU's
        subprocess.run(["mpicxx", *flags, source, "-o", program], check=True)
        in_c = Contender(library, "mpirun", [program], only=Collective)
        for_steps = Contender(library, "mpirun", [sys.executable, *WORKER, "floor"], only=Training)
        return [in_c, for_steps] if library == "Floor" else [in_c]
    if not (horovod / "bin" / "horovodrun").exists():
        return f"there is none in {horovod}; --install-horovod fetches it"
    command = [str(horovod / "bin" / "python"), *WORKER, "horovod"]
    return [
        Contender(library, str(horovod / "bin" / "mpirun"), command, {"HOROVOD_CYCLE_TIME": cycle})
        for cycle in ("1", "0.1")
    ]


def install_horovod(prefix: Path) -> None:
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        sys.exit("Horovod comes from conda-forge, which needs micromamba, mamba or conda")
    packages = ["horovod=0.28.1", "pytorch=2.1.*=cpu*", "numpy<2"]
    create = [tool, "create", "--yes", "--prefix", str(prefix), "-c", "conda-forge"]
    if subprocess.run([*create, *packages]).returncode != 0:
        sys.exit(f"{tool} could not install {' '.join(packages)}")
