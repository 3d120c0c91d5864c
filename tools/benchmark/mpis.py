"""The MPIs that Roundel is compared with: the system's, and two from PyPI.

Each of those two gets a folder of its own. In the project's environment it would shadow mpirun.
"""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark.job import BUILD, UNBOUND, Contender, run_quietly
from benchmark.programs import build_from_c
from benchmark.rows import MPIS

START_TIMEOUT = 60
# For Hydra, which launches both. Given a host's name or address, Intel's would query the DNS.
ON_THIS_HOST = "-launcher", "fork", "-iface", "lo"
# Ranks on one host use shared memory. These keep the network layers off all but the loopback.
NO_NETWORK = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


@dataclass(frozen=True)
class Wheel:
    requirements: tuple[str, ...]
    launch_options: tuple[str, ...]
    environment: dict[str, str]


WHEELS = {
    "mpich": Wheel(("mpich==5.*",), UNBOUND, {}),
    "intel": Wheel(
        ("impi-rt==2021.*", "impi-devel==2021.*"),
        (),
        # It finds its tuning files under its root.
        {"I_MPI_ROOT": str(BUILD / "intel"), "I_MPI_FABRICS": "shm", "I_MPI_PIN": "0"},
    ),
}


def find(key: str, rows: list[str]) -> Contender | str:
    """How to run those rows on one of MPIS, which is installed if need be, or why it is absent."""
    if key not in WHEELS:
        if shutil.which("mpicxx") is None:
            return "there is no mpicxx to build it with"
        return Contender(MPIS[key], [build_from_c()], rows)

    wheel, prefix = WHEELS[key], BUILD / key
    launcher = str(prefix / "bin" / "mpiexec.hydra"), *ON_THIS_HOST, *wheel.launch_options
    # The two libraries have the same name, so another on the user's path could be loaded.
    environment = {"LD_LIBRARY_PATH": str(prefix / "lib"), **NO_NETWORK, **wheel.environment}
    failure = f"pip could not install {' '.join(wheel.requirements)}"
    try:
        if not prefix.exists():
            _install(wheel, prefix)
        failure = "it does not build or start here"
        contender = Contender(MPIS[key], [build_from_c(prefix)], rows, launcher, environment)
        # With no rows, so that a wrong result later stops the benchmark instead.
        replace(contender, rows=[]).run(ranks=2, seconds=0, timeout=START_TIMEOUT)
    except (subprocess.SubprocessError, OSError) as error:
        print(getattr(error, "output", None) or error, file=sys.stderr)
        return failure
    return contender


def _install(wheel: Wheel, prefix: Path) -> None:
    print(f"Installing {' '.join(wheel.requirements)} into {prefix}", file=sys.stderr)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    # Renamed once it is whole, so that an interrupted install is not taken for one.
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        staged = Path(scratch, prefix.name)
        pip = sys.executable, "-m", "pip", "install", "--ignore-installed", "--only-binary=:all:"
        run_quietly([*pip, f"--prefix={staged}", *wheel.requirements])
        staged.rename(prefix)
