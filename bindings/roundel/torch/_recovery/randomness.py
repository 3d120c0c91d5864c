"""The state of random generators, in a form that `weights_only=True` loads."""

from typing import Any

import torch

from roundel._recovery import randomness

KINDS = torch.Generator, *randomness.KINDS


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return randomness.state_of(generator)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    else:
        randomness.set_state(generator, state)


def global_state() -> dict[str, Any]:
    """Of Python, NumPy, PyTorch's CPU, and the current GPU."""
    gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {**randomness.global_state(), "torch": torch.get_rng_state(), "gpu": gpu}


def set_global_state(state: dict[str, Any]) -> None:
    randomness.set_global_state(state)
    torch.set_rng_state(state["torch"])
    if state["gpu"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["gpu"])
