"""DistributedOptimizer's arguments, checked."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.nn.parameter import is_lazy

from roundel import _options


@dataclass(frozen=True, eq=False)
class Options(_options.Options):
    """The options that all frameworks share, and the names of the parameters."""

    names: dict[torch.Tensor, str]


def params_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
    if any(map(is_lazy, params_of(optimizer))):
        raise ValueError(
            "the model has lazy parameters, whose shapes are not known yet. Run one forward pass "
            "before DistributedOptimizer()"
        )


def names_of(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[tuple[str, torch.Tensor]] | None
) -> dict[torch.Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) pairs, as model.named_parameters() does"
        )
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(
            f"named_parameters repeats the names {repeated}. With several models, give each a "
            'prefix, as in model.named_parameters(prefix="encoder")'
        )
    names = {param: str(name) for name, param in pairs}
    for number, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            if param not in names:
                raise ValueError(
                    f"named_parameters lacks parameter {index} of the optimizer's group {number}, "
                    f"of shape {list(param.shape)}. Name every parameter of the optimizer, or "
                    "leave out named_parameters"
                )
    return names
