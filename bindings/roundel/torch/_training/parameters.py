"""An optimizer's parameters as they are now: the program may add, freeze and share them."""

import weakref

import torch

from roundel import _core, _session
from roundel._naming import digest
from roundel.torch._training import naming
from roundel.torch._training.carry import Carry
from roundel.torch._training.options import Options, params_of
from roundel.torch._training.plan import Plan
from roundel.torch._training.watch import Listener, Watch, watch_of


class Parameters:
    """The list, and the name by which the other ranks know it."""

    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        self.options = options
        self.all: list[torch.Tensor] = []  # another list only when the parameters are others
        self._optimizer = weakref.ref(optimizer)
        self._outline: list[int] = []
        self.names = _session.current.names
        self._name = ""
        self.first_round = 0  # which tells apart the optimizers that share a name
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
            self.first_round = self.names.reductions[self._name]
        return self._name

    def rounds(self) -> int:
        return self.names.reductions[self.name()]

    def count_round(self) -> None:
        self.names.reductions[self.name()] += 1
        _session.current.reductions += 1

    def adopt_name(self, name: str, first_round: int, rounds: int) -> None:
        """For a rank that has missed rounds, perhaps all of them."""
        self._name = self._name or naming.name_for(
            self.names, self.named(), self.options.process_set, name
        )
        self.first_round, self.names.reductions[name] = first_round, rounds

    def refresh(self) -> bool:
        """Catch up with the optimizer, and say whether anything changed."""
        groups = self.optimizer().param_groups
        # An id is even, so this tells both which parameters there are and which are frozen.
        outline = [id(param) + param.requires_grad for group in groups for param in group["params"]]
        if outline == self._outline:
            return False
        params = list(dict.fromkeys(params_of(self.optimizer())))
        # In the order of the names, since programs make groups from sets.
        places = {param: place for place, param in enumerate(self.options.names)}
        params.sort(key=lambda param: places.get(param, len(places)))
        if list(map(id, params)) != list(map(id, self.all)):
            self.all = params
        self._outline = outline
        self._on_change()
        return True

    def _on_change(self) -> None:
        pass


class WatchedParameters(Parameters):
    """Also keeps the parameters' hooks pointed at `listener`, and the plan for reducing them."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, options: Options, listener: Listener
    ) -> None:
        self.carry = Carry(options.op, options.process_set)
        self._listener = weakref.ref(listener)
        self._watches: list[Watch] = []
        self._has_lost = False
        self.owed: set[torch.Tensor] = set()  # frozen, but with a gradient still to be reduced
        self._plan: Plan | None = None
        super().__init__(optimizer, options)

    def plan(self) -> Plan:
        if self._plan is None:
            trainable = [
                (label, param)
                for (label, param), watch in zip(self.named(), self._watches, strict=True)
                if (param.requires_grad or param in self.owed) and watch.owner is self._listener
            ]
            self._plan = Plan(self.name(), trainable, self.options, self.carry)
        return self._plan

    def known_sparse(self) -> list[bool]:
        return [watch.is_sparse for watch in self._watches]

    def adopt_sparse(self, known_sparse: list[bool]) -> None:
        # If the ranks' parameters differ, the broadcast of their weights will say how.
        for watch, is_sparse in zip(self._watches, known_sparse, strict=False):
            watch.is_sparse = is_sparse
        self._plan = None

    def lose_one(self) -> None:
        """Another optimizer has taken over a parameter's hooks."""
        self._has_lost = True
        self._plan = None

    def reclaim(self) -> bool:
        """refresh(), and take back the parameters that another optimizer has had since."""
        if self.refresh():
            return True
        if not self._has_lost:
            return False
        self._on_change()
        return True

    def look_ahead_of(self, param: torch.Tensor) -> None:
        watch_of(param).look_ahead(param)

    def set_owed(self, owed: set[torch.Tensor]) -> None:
        self.owed, self._plan = owed, None

    def follow_totals(self) -> None:
        if not self.carry.is_active:
            self.carry.is_active = True
            self._look_ahead()

    def _on_change(self) -> None:
        for watch in self._watches:
            if watch.owner is self._listener:
                watch.hand_to()
        self._watches = list(map(watch_of, self.all))
        for watch in self._watches:
            watch.hand_to(self._listener)
        size = sum(param.numel() * param.element_size() for param in self.all)
        if size >= _core.bucket_size() or self.options.groups is not None or self.carry.is_active:
            self._look_ahead()
        self._has_lost, self._plan = False, None

    def _look_ahead(self) -> None:
        for param, watch in zip(self.all, self._watches, strict=True):
            watch.look_ahead(param)
