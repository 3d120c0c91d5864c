"""Puts a bundle together from what tools/gpu-check has built, in the project's .venv."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_check import layout

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/cpp"
MOST_MIB = 48
PACKAGES = "cloudpickle", "tqdm"  # for Roundel and the example; the host has NumPy and PyTorch

# The targets of Meson's that go into native/.
NATIVE = "gpu_checks", "simulated_gpu_checks", "simulated_doctor", "libpreloaded_gpu.so"
# Every Linux has these, and a copy could be older than what PyTorch needs.
OF_THE_SYSTEM = (
    "libc.",
    "libm.",
    "libdl.",
    "librt.",
    "libpthread.",
    "libgcc_s.",
    "libstdc++.",
    "ld-",
)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Bundle:
    """A bundle that is being assembled in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._site = self.at(layout.SITE)

    def at(self, path: Path) -> Path:
        """Where one of gpu_check.layout's paths is in this bundle."""
        return self.folder / path.relative_to(layout.BUNDLE)

    def install_packages(self, python: Path, wheel: Path) -> None:
        pip = python, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"
        output_of(*pip, "--no-compile", "--target", self._site, wheel, *PACKAGES)
        (self._site / "bin/tqdm").unlink()  # it names the Python that installed it

    def add_checks(self) -> None:
        not_needed = shutil.ignore_patterns("__pycache__", "*.sh", "native", "bundle.py")
        source = Path(__file__).parent
        shutil.copytree(source, self.folder / "gpu_check", ignore=not_needed)
        for name in "run", "activate":
            shutil.copy(source / f"{name}.sh", self.folder / name)
        (self.folder / "support").mkdir()
        for name in "__init__.py", "digits.py", "dispatch.py", "simulated_torch.py":
            shutil.copy(ROOT / "tests/support" / name, self.folder / "support")
        self.at(layout.NATIVE).mkdir()
        for name in NATIVE:
            shutil.copy(BUILD / "tests" / name, self.at(layout.NATIVE))

    def add_examples(self) -> None:
        """The digits go along as MNIST-format files, so that the host needs no scikit-learn."""
        from sklearn.datasets import load_digits

        from support.mnist import idx

        shutil.copytree(
            ROOT / "examples",
            self.at(layout.EXAMPLES),
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        data, digits = self.at(layout.DATA), load_digits()
        data.mkdir()
        images = (digits.images * 255 / 16).round().astype(int)
        for prefix, held_out in ("train", False), ("t10k", True):
            rows = [row for row in range(len(images)) if (row % 5 == 0) == held_out]
            (data / f"{prefix}-images-idx3-ubyte").write_bytes(idx(images[rows]))
            (data / f"{prefix}-labels-idx1-ubyte").write_bytes(idx(digits.target[rows]))
        (data / "SOURCE").write_text(
            "The UCI handwritten digits of E. Alpaydin and C. Kaynak, as scikit-learn ships them.\n"
        )

    def own_binaries(self) -> list[Path]:
        return [
            *sorted(self._site.glob("bin/roundel*")),
            *self._site.glob("roundel/_core*.so"),
            *sorted(self.at(layout.NATIVE).iterdir()),
        ]

    def add_libraries(self) -> None:
        """Whatever our binaries load that the host may lack."""
        libraries = self._site / "lib"
        libraries.mkdir()
        for binary in self.own_binaries():
            for name, source in re.findall(r"(\S+) => (.*) \(0x", output_of("ldd", binary)):
                if not name.startswith(OF_THE_SYSTEM):
                    shutil.copy(source, libraries / name)

    def write_manifest(self, python: Path) -> None:
        query = (
            "import sysconfig as s; print(s.get_python_version(), s.get_config_var('EXT_SUFFIX'))"
        )
        version, suffix = output_of(python, "-c", query).split()
        commit = "unknown"
        if (ROOT / ".git").exists():
            commit = output_of("git", "-C", ROOT, "describe", "--always", "--dirty")
        binaries = [str(path.relative_to(self.folder)) for path in self.own_binaries()]
        manifest = {"commit": commit, "python": version, "extension_suffix": suffix}
        text = json.dumps(manifest | {"binaries": binaries}, indent=1)
        self.at(layout.MANIFEST).write_text(text + "\n")

    def mebibytes(self) -> float:
        return sum(path.lstat().st_size for path in self.folder.rglob("*")) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to put the bundle")
    parser.add_argument(
        "python", type=Path, help="an interpreter of the GPU host's Python version, with pip"
    )
    parser.add_argument("wheel", type=Path, help="Roundel's wheel, built for that Python")
    options = parser.parse_args()
    output_of("ninja", "-C", BUILD, "--quiet", *(f"tests/{name}" for name in NATIVE))
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Bundle(Path(scratch))
        bundle.install_packages(options.python, options.wheel)
        bundle.add_checks()
        bundle.add_examples()
        bundle.add_libraries()
        bundle.write_manifest(options.python)
        size = bundle.mebibytes()
        if size > MOST_MIB:
            sys.exit(f"error: the bundle would have {size:.1f} MiB, and the limit is {MOST_MIB}")
        # Results that an earlier run has left beside these stay.
        options.folder.mkdir(parents=True, exist_ok=True)
        for entry in bundle.folder.iterdir():
            if entry.is_dir():
                shutil.rmtree(options.folder / entry.name, ignore_errors=True)
            shutil.move(entry, options.folder / entry.name)
    print(f"The bundle has {size:.1f} MiB. On the GPU host, start {options.folder / 'run'}")


if __name__ == "__main__":
    main()
