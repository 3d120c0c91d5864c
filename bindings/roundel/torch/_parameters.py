"""An optimizer's parameters as they are now: the program may add, freeze and share them."""

import weakref
from collections.abc import Mapping

import torch

from roundel import _core
from roundel._process_sets import ProcessSet
from roundel.torch import _carry
from roundel.torch._naming import name_for
from roundel.torch._round import Plan
from roundel.torch._watch import Listener, Watch, watch_of


class Parameters:
    """Keeps the parameters' hooks pointed at `listener`, and the plan for reducing them."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[torch.Tensor, str],
        op: int,
        process_set: ProcessSet,
        listener: Listener,
    ) -> None:
        self.all: list[torch.Tensor] = []  # another list only when the parameters are others
        self._optimizer = weakref.ref(optimizer)
        self._names = names
        self._op = op
        self._process_set = process_set
        self._listener = weakref.ref(listener)
        self._watches: list[Watch] = []
        self._outline: list[int] = []
        self._has_lost = False
        self._name = ""
        self._plan: Plan | None = None
        self.refresh(reclaim=True)

    def named(self) -> list[tuple[str, torch.Tensor]]:
        pairs = enumerate(self.all)
        return [(self._names.get(param, f"parameter {index}"), param) for index, param in pairs]

    def name(self) -> str:
        """Fixed by the first call."""
        if not self._name:
            self._name = name_for(self.named(), self._process_set)
        return self._name

    def plan(self) -> Plan:
        if self._plan is None:
            trainable = [
                (label, param)
                for (label, param), watch in zip(self.named(), self._watches, strict=True)
                if param.requires_grad and watch.owner is self._listener
            ]
            self._plan = Plan(self.name(), trainable, self._op, self._process_set)
        return self._plan

    def lose_one(self) -> None:
        """Another optimizer has taken over a parameter's hooks."""
        self._has_lost = True
        self._plan = None

    def refresh(self, reclaim: bool) -> bool:
        """Catch up with the optimizer, and say whether anything changed.

        With `reclaim`, also take back the parameters that another optimizer has had since.
        """
        optimizer = self._optimizer()
        assert optimizer is not None
        groups = optimizer.param_groups
        # An id is even, so this tells both which parameters there are and which are frozen.
        outline = [id(param) + param.requires_grad for group in groups for param in group["params"]]
        if outline == self._outline and not (reclaim and self._has_lost):
            return False
        for watch in self._watches:
            if watch.owner is self._listener:
                watch.hand_to()
        params = list(dict.fromkeys(param for group in groups for param in group["params"]))
        if list(map(id, params)) != list(map(id, self.all)):
            self.all, self._watches = params, list(map(watch_of, params))
        size = sum(param.numel() * param.element_size() for param in params)
        looks_ahead = size >= _core.bucket_size() or _carry.applies(self._op, self._process_set)
        for param, watch in zip(params, self._watches, strict=True):
            watch.hand_to(self._listener)
            if looks_ahead:
                watch.look_ahead(param)
        self._outline, self._has_lost, self._plan = outline, False, None
        return True
