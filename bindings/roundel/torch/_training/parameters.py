"""An optimizer's parameters as they are now: the program may add, freeze and share them."""

import weakref
from collections.abc import Callable

import torch

from roundel import _core, _session
from roundel._naming import digest
from roundel.torch._training import naming
from roundel.torch._training.options import Options, params_of


class Parameters:
    """The list, and the name by which the other ranks know it."""

    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        self.options = options
        self.all: list[torch.Tensor] = []  # another list only when the parameters are others
        self._optimizer = weakref.ref(optimizer)
        self.outline = _core.Outline(optimizer)
        self._listener: Callable[[], Callable[[], None] | None] = lambda: None
        self.names = _session.current.names
        self._name = ""
        self.first_sync = 0  # which tells apart the optimizers that share a name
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
        """Fixed by the first call."""
        if not self._name:
            self._name = naming.name_for(self.names, self.named(), self.options.process_set)
            self.first_sync = self.names.reductions[self._name]
        return self._name

    def syncs(self) -> int:
        return self.names.reductions[self.name()]

    def adopt_name(self, name: str, first_sync: int, syncs: int) -> None:
        """For a rank that has missed syncs, perhaps all of them."""
        self._name = self._name or naming.name_for(
            self.names, self.named(), self.options.process_set, name
        )
        self.first_sync, self.names.reductions[name] = first_sync, syncs

    def on_change(self, method: Callable[[], None]) -> None:
        """Call `method` now, and whenever refresh() finds a change. It is held weakly."""
        self._listener = weakref.WeakMethod(method)
        method()

    def refresh(self) -> None:
        """Catch up with the optimizer."""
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
