"""Where things are in a bundle. This package lies at its top."""

from pathlib import Path

BUNDLE = Path(__file__).parents[1]
MANIFEST = BUNDLE / "bundle.json"
SITE = BUNDLE / "site"  # what pip has installed: Roundel and the example's packages
NATIVE = BUNDLE / "native"  # the C++ checks, and the simulated GPU
EXAMPLES = BUNDLE / "examples"
DATA = EXAMPLES / "digits"


def native(name: str, is_simulated: bool) -> Path:
    """`gpu_checks` or `doctor`, each of which is linked with CUDA and again with the simulation."""
    if is_simulated:
        return NATIVE / f"simulated_{name}"
    return SITE / "bin/roundel-doctor" if name == "doctor" else NATIVE / name
