"""An optimizer's parameters as they are now: the program may add, freeze and share them."""

import weakref
from collections.abc import Callable

import torch

from roundel import _core, _session
from roundel._naming import digest
from roundel.torch._training import naming
from roundel.torch._training.options import Options, params_of


class Parameters:
    """An optimizer's current list of parameters, and the name that its collectives use."""

    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        self.options = options
        self.all: list[torch.Tensor] = []  # replaced only when the parameters change
        self._optimizer = weakref.ref(optimizer)
        self.outline = _core.Outline(optimizer)
        self._listener: Callable[[], Callable[[], None] | None] = lambda: None
        self.names = _session.current.names
        self._name = ""
        self.first_sync = 0  # tells apart optimizers that share a name
        self.refresh()
        self.first_looks = digest([(label, param.shape) for label, param in self.named()])

    def is_alive(self) -> bool:
        return self._optimizer() is not None

    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def named(self) -> list[tuple[str, torch.Tensor]]:
        names, pairs = self.options.names, enumerate(self.all)
        return [(names.get(param, f"parameter {index}"), param) for index, param in pairs]

    def is_named(self) -> bool:
        return bool(self._name)

    def name(self) -> str:
        """Return the name, which the first call assigns."""
        if not self._name:
            self._name = naming.name_for(self.names, self.named(), self.options.process_set)
            self.first_sync = self.names.reductions[self._name]
        return self._name

    def syncs(self) -> int:
        return self.names.reductions[self.name()]

    def adopt_name(self, name: str, first_sync: int, syncs: int) -> None:
        """Take the name and the counts of the other ranks, after missing syncs in join()."""
        self._name = self._name or naming.name_for(
            self.names, self.named(), self.options.process_set, name
        )
        self.first_sync, self.names.reductions[name] = first_sync, syncs

    def on_change(self, method: Callable[[], None]) -> None:
        """Call `method` now, and whenever refresh() finds a change. It is held weakly."""
        self._listener = weakref.WeakMethod(method)
        method()

    def refresh(self) -> None:
        """Read the optimizer's parameter groups again, if they have changed."""
        if not self.outline.is_stale():
            return
        params = list(dict.fromkeys(params_of(self.optimizer())))
        # In the order of the names, since programs make groups from sets.
        places = {param: place for place, param in enumerate(self.options.names)}
        params.sort(key=lambda param: places.get(param, len(places)))
        if list(map(id, params)) != list(map(id, self.all)):
            self.all = params
        self.outline.accept()
        if listener := self._listener():
            listener()
