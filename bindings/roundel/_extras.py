"""The packages that only an integration needs."""

import importlib.util


def require(package: str, integration: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{integration} needs {package}: pip install {package}", name=package
        )
