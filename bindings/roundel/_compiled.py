"""Describes a collective as JSON, which a graph can hold and native/compiled/call.cpp reads."""

import dataclasses
import json
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Literal

from roundel._basics import Adasum, Average, Max, Min, Product, Sum
from roundel._options import is_one_of
from roundel._process_sets import ProcessSet, group_rank_in, id_of, members_of

Kind = Literal["allreduce", "broadcast", "allgather", "alltoall", "reducescatter"]
DTYPES = {
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
}


@dataclasses.dataclass(frozen=True)
class Call:
    """All the arguments of a collective but its tensors. It is immutable: `but()` makes a copy."""

    kind: Kind
    name: str  # empty to match by the order of the calls
    set_id: int
    ranks: Sequence[int]  # that set's members, since a graph may outlive the set and its id
    place: int  # this rank's group rank; saved graphs have it under this key
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    is_compressed: bool = False
    labels: Sequence[str] = ()
    labels_may_differ: bool = False
    is_scoped: bool = False  # TensorFlow's kernel takes its node's full name in place of `name`
    follows_horovod: bool = False  # whether its gradient has Horovod's conventions

    @staticmethod
    def of(kind: Kind, name: str | None, process_set: ProcessSet) -> "Call":
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, but is {name!r}")
        ranks, group_rank = tuple(members_of(process_set)), group_rank_in(process_set)
        return Call(kind, name or "", id_of(process_set), ranks, group_rank)

    @staticmethod
    def broadcast(root_rank: int, name: str | None, process_set: ProcessSet) -> "Call":
        members = members_of(process_set)
        if not hasattr(root_rank, "__index__") or operator.index(root_rank) not in members:
            raise ValueError(f"root_rank is {root_rank!r}, but must be one of the ranks {members}")
        return Call.of("broadcast", name, process_set).but(root=operator.index(root_rank))

    @staticmethod
    def parse(text: str | bytes) -> "Call":
        return Call(**json.loads(text))

    def reducing(self, op: int, prescale: float = 1.0, postscale: float = 1.0) -> "Call":
        if not is_one_of(op, Average, Sum, Adasum, Min, Max, Product):
            raise ValueError(f"op must be Average, Sum, Adasum, Min, Max or Product, but is {op!r}")
        for name, factor in ("prescale_factor", prescale), ("postscale_factor", postscale):
            if not (isinstance(factor, numbers.Real) and math.isfinite(factor)):
                raise ValueError(f"{name} must be a finite Python number, but is {factor!r}")
        return self.but(op=op, prescale=float(prescale), postscale=float(postscale))

    def but(self, **changes: Any) -> "Call":
        return Call(**vars(self) | changes)

    def backward(self, kind: Kind, op: int = Sum) -> "Call":
        """A call among the same ranks, for the gradient of this one."""
        name = self.name and f"{self.name}.gradient"
        call = Call(kind, name, self.set_id, self.ranks, self.place, op)
        return call.but(is_scoped=self.is_scoped, follows_horovod=self.follows_horovod)

    @property
    def group_rank(self) -> int:
        return self.place

    @property
    def group_size(self) -> int:
        return len(self.ranks)

    @property
    def is_elementwise(self) -> bool:
        return self.kind in ("allreduce", "broadcast")

    def text(self) -> str:
        return json.dumps(vars(self))
