"""DistributedOptimizer's arguments, checked."""

import math
import numbers
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.nn.parameter import is_lazy

from roundel._basics import Adasum, Average, Max, Min, Sum
from roundel._compression import Compresses, check_compression
from roundel._process_sets import ProcessSet, members_of

Groups = int | Sequence[Sequence[torch.Tensor]] | None


@dataclass(frozen=True, eq=False)
class Options:
    names: dict[torch.Tensor, str]
    compression: Compresses
    op: int
    predivide: float
    groups: Groups
    sparse_as_dense: bool
    process_set: ProcessSet

    def __post_init__(self) -> None:
        check_compression(self.compression)
        if self.op not in (Average, Sum, Adasum, Min, Max):
            raise ValueError(f"op is {self.op!r}, but must be Average, Sum, Adasum, Min or Max")
        factor = self.predivide
        if not (isinstance(factor, numbers.Real) and math.isfinite(factor) and factor > 0):
            raise ValueError(f"gradient_predivide_factor is {factor!r}, but must be above 0")
        if factor != 1 and self.op != Average:
            raise ValueError("gradient_predivide_factor is for op=Average only")
        members_of(self.process_set)


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
    if any(is_lazy(param) for group in optimizer.param_groups for param in group["params"]):
        raise ValueError("the model has lazy parameters; run one forward pass before wrapping")


def checked_passes(passes: int) -> int:
    if not (isinstance(passes, numbers.Real) and passes >= 1 and passes % 1 == 0):
        raise ValueError(
            f"backward_passes_per_step is {passes!r}, but must be a whole number of 1 or more"
        )
    return int(passes)


def checked_groups(groups: Groups, num_groups: int) -> Groups:
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; pass groups", DeprecationWarning, 3)
        groups = num_groups if groups is None else groups
    if groups is None or (isinstance(groups, int) and groups > 0):
        return groups
    lists = _lists_of_tensors(groups)
    if lists is None:
        raise ValueError("groups must be a number of 1 or more, or a list of lists of parameters")
    listed = [param for group in lists for param in group]
    if len(set(listed)) < len(listed):
        raise ValueError("groups lists a parameter twice")
    return lists


def _lists_of_tensors(groups: object) -> list[list[torch.Tensor]] | None:
    if not isinstance(groups, list | tuple):
        return None
    if any(isinstance(group, torch.Tensor) or not isinstance(group, Iterable) for group in groups):
        return None
    lists = [list(group) for group in groups]
    return lists if all(torch.is_tensor(param) for group in lists for param in group) else None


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
        raise ValueError(f"named_parameters repeats the names {repeated}")
    names = {param: str(name) for name, param in pairs}
    for number, group in enumerate(optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            if param not in names:
                raise ValueError(
                    f"named_parameters lacks parameter {index} of the optimizer's group {number}, "
                    f"of shape {list(param.shape)}"
                )
    return names
