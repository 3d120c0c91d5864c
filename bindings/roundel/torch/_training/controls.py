"""The methods and attributes that a wrapped optimizer gains."""

import contextlib
import weakref
from collections.abc import Iterator

import torch

from roundel._compat.torch import never_compiled
from roundel._options import checked_passes
from roundel.torch._training.hooking import takes_hooks
from roundel.torch._training.options import Options
from roundel.torch._training.reducer import Reducer

_METHODS = "no_sync", "set_backward_passes_per_step", "skip_synchronize", "synchronize"


class Controls:
    """Implements those methods. Without a reducer, as in a job of one rank, they do nothing."""

    def __init__(self, optimizer: torch.optim.Optimizer, reducer: Reducer | None) -> None:
        self.has_synchronized = False  # since the last step
        self.skips_synchronize = False
        self._optimizer = weakref.ref(optimizer)
        self._reducer = reducer

    def install(self, options: Options, passes: int) -> None:
        """Add the methods to the optimizer object and not its class, so pickles omit them."""
        optimizer = self._optimizer()
        assert optimizer is not None
        vars(optimizer).update({name: getattr(self, name) for name in _METHODS})
        for name, value in {
            "backward_passes_per_step": passes,
            "gradient_predivide_factor": options.predivide,
            "op": options.op,
            "process_set": options.process_set,
            "sparse_as_dense": options.sparse_as_dense,
        }.items():
            if not hasattr(optimizer, name):
                setattr(optimizer, name, value)
        if self._reducer is not None and takes_hooks(optimizer):
            optimizer.register_load_state_dict_post_hook(self._restart_count)

    @never_compiled
    def synchronize(self) -> None:
        """Reduce the gradients now, for example to clip them part-way through an accumulation."""
        self.has_synchronized = True
        if self._reducer is not None:
            self._reducer.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Make `step()` inside the block treat a `.grad` that was replaced as already reduced."""
        before, self.skips_synchronize = self.skips_synchronize, True
        try:
            yield
        finally:
            self.skips_synchronize = before

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this context only accumulate. The next one outside reduces all."""
        if self._reducer is None:
            yield
            return
        before, self._reducer.is_suspended = self._reducer.is_suspended, True
        try:
            yield
        finally:
            self._reducer.is_suspended = before

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Reduce on every `passes`-th backward pass, counting from now."""
        passes = checked_passes(passes)
        vars(self._optimizer())["backward_passes_per_step"] = passes
        if self._reducer is not None:
            self._reducer.passes_per_step, self._reducer.passes = passes, 0

    def _restart_count(self, *_optimizer: object) -> None:
        if self._reducer is not None:
            self._reducer.passes = 0
