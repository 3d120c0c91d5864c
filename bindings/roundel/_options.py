"""Checks the arguments that the DistributedOptimizer of every framework takes."""

import math
import numbers
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from roundel._basics import Adasum, Average, Max, Min, Sum
from roundel._compression import Compresses, check_compression
from roundel._process_sets import ProcessSet, members_of

Groups = int | Sequence[Sequence[Any]] | None
# Gives a parameter's identity, where parameters are not hashable or several objects wrap one.
Key = Callable[[Any], Hashable]


@dataclass(frozen=True, eq=False)
class Options:
    """How an optimizer's gradients are to be reduced."""

    compression: Compresses
    op: int
    predivide: float
    groups: Groups
    sparse_as_dense: bool
    process_set: ProcessSet

    def __post_init__(self) -> None:
        check_compression(self.compression)
        if not is_one_of(self.op, Average, Sum, Adasum, Min, Max):
            raise ValueError(f"op is {self.op!r}, but must be hvd.Average, Sum, Adasum, Min or Max")
        factor = self.predivide
        if not (isinstance(factor, numbers.Real) and math.isfinite(factor) and factor > 0):
            raise ValueError(f"gradient_predivide_factor is {factor!r}, but must be above 0")
        if factor != 1 and self.op != Average:
            raise ValueError("gradient_predivide_factor is for op=Average only")
        members_of(self.process_set)

    @property
    def arithmetic(self) -> tuple[int, float, float]:
        return self.op, 1 / self.predivide, self.predivide


def is_one_of(op: object, *reductions: int) -> bool:
    """torch.distributed's ReduceOp.SUM is equal to Average, so the type has to be checked too."""
    return isinstance(op, int) and op in reductions


def resolve_op(average: bool | None, op: int | None) -> int:
    if average is None:
        return Average if op is None else op
    if not isinstance(average, bool):
        raise TypeError(
            f"average must be True or False, not {average!r}. To choose a reduction, pass it by "
            "keyword, as in op=hvd.Sum"
        )
    if op is not None:
        raise ValueError("pass either op or average, not both")
    warnings.warn("average is deprecated; pass op=Average or op=Sum", DeprecationWarning, 3)
    return Average if average else Sum


def checked_passes(passes: int) -> int:
    if not (isinstance(passes, numbers.Real) and passes >= 1 and passes % 1 == 0):
        raise ValueError(
            f"backward_passes_per_step is {passes!r}, but must be a whole number of 1 or more"
        )
    return int(passes)


def checked_groups(groups: Groups, num_groups: int, key: Key = id) -> Groups:
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; pass groups", DeprecationWarning, 3)
        groups = num_groups if groups is None else groups
    if groups is None or (isinstance(groups, int) and groups > 0):
        return groups
    lists = _lists_of_tensors(groups)
    if lists is None:
        raise ValueError("groups must be a number of 1 or more, or a list of lists of parameters")
    listed = [key(param) for group in lists for param in group]
    if len(set(listed)) < len(listed):
        raise ValueError("groups lists a parameter twice")
    return lists


def indices_in_groups(
    groups: Groups, params: Sequence[Any], key: Key
) -> int | list[list[int]] | None:
    """Horovod's `groups`, with each parameter as its index in `params`, or left out if absent."""
    if groups is None or isinstance(groups, int):
        return groups
    index_of = {key(param): index for index, param in enumerate(params)}
    keys = [map(key, group) for group in groups]
    return [[index_of[one] for one in group if one in index_of] for group in keys]


def _is_tensor(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.ndarray)


def _lists_of_tensors(groups: object) -> list[list[Any]] | None:
    if not isinstance(groups, list | tuple):
        return None
    if any(_is_tensor(group) or not isinstance(group, Iterable) for group in groups):
        return None
    lists = [list(group) for group in groups]
    return lists if all(_is_tensor(param) for group in lists for param in group) else None
