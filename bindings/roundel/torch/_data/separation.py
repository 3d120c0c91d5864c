"""Gives each rank random numbers of its own, from the start of training.

Ranks that share a seed would draw the same dropout masks and noise for their different samples.
Rank 0 keeps its sequences, so they stay those of a single process. The other ranks derive new seeds
from their state and their rank, so a rerun repeats. Generators that already differ are left alone.
"""

import warnings
from collections.abc import Callable

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from roundel import _basics, _session
from roundel._compat.torch import is_compiling
from roundel._objects import allgather_object
from roundel.torch._data.randomness import global_state, mixed, seed_generators, seeds_from


class Separation:
    """Reseeds the global generators that match a lower rank's. There is one for each session."""

    def __init__(self) -> None:
        self.were_alike: set[str] = set()  # the generators that the program seeds alike everywhere
        self._pending: list[str] = []  # those that are now like a lower rank's
        self._seed = torch.initial_seed()  # a change shows that the program has seeded again
        self._is_trained: Callable[[torch.nn.Module], bool] | None = None
        self._hook: RemovableHandle | None = None
        self.has_begun = False
        _session.current.on_shutdown.callback(self._unhook)

    def compare(self, name: str) -> None:
        """Find the generators that are in the same state as a lower rank's. It is collective."""
        # For PyTorch compare the seeds, which also catches ranks at different points of one
        # sequence.
        own = seeds_from(global_state()) | {"torch": torch.initial_seed()}
        if "gpu" in own:
            own["gpu"] = torch.cuda.initial_seed()
        every = [one or {} for one in allgather_object(own, name)]
        lower = every[: _basics.rank()]
        self._pending = [key for key in own if any(one.get(key) == own[key] for one in lower)]
        if len(every) > 1:
            self.were_alike |= {
                key for key in own if all(one.get(key) == own[key] for one in every)
            }
        self._seed = torch.initial_seed()

    def separate(self) -> None:
        """Reseed what compare() found. It is local, and cheap when there is nothing to do."""
        self.has_begun = True
        if self._hook is not None:
            self._unhook()
        is_reseeded = torch.initial_seed() != self._seed
        if self._pending or (is_reseeded and _basics.rank()):
            seeds = mixed(seeds_from(global_state()), _basics.rank())
            seed_generators(seeds if is_reseeded else {key: seeds[key] for key in self._pending})
            self._pending, self._seed = [], torch.initial_seed()

    def await_forward(self, is_trained: Callable[[torch.nn.Module], bool]) -> None:
        """Separate at the first training forward pass, for loops without a prepared loader.

        It is collective.
        """
        self.compare("the random generators")
        self._is_trained = is_trained
        if self._hook is None:
            # A hook on the model would get into its pickles and copies. This one removes itself.
            self._hook = register_module_forward_pre_hook(self._before_forward)
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are glo")

    def after_restore(self) -> None:
        """Compare the generators again after a checkpoint has loaded them. It is collective."""
        if self._is_trained is not None:
            self.await_forward(self._is_trained)

    def _before_forward(self, module: torch.nn.Module, _inputs: object) -> None:
        is_training = not is_compiling() and module.training and torch.is_grad_enabled()
        if is_training and self._is_trained is not None and self._is_trained(module):
            self.separate()

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def separation() -> Separation:
    return _session.current.part(Separation)
