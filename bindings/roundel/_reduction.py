"""Reduces a finished list of gradients, for TensorFlow's tape and for Keras."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from roundel import _core
from roundel._basics import Max
from roundel._compiled import Call
from roundel._compression import NoneCompressor, with_compression
from roundel._naming import bucket_name
from roundel._options import Groups, Options
from roundel._process_sets import id_of, members_of

_ABSENT, _SPARSE, _DENSE = range(3)


class Tensors:
    """What it needs of a framework. The defaults suit one with no sparse gradients or overlap."""

    def is_tracing(self) -> bool:
        raise NotImplementedError

    def allreduce(self, tensors: list[Any], call: Call) -> list[Any]:
        raise NotImplementedError

    def densify(self, gradient: Any) -> Any:
        """Returns a dense one as it is."""
        raise NotImplementedError

    def placeholder(self) -> Any:
        """A tensor with no elements."""
        raise NotImplementedError

    def zeros(self, variable: Any, is_sparse: bool) -> Any:
        """Not called while tracing."""
        raise NotImplementedError

    def is_sparse(self, gradient: Any) -> bool:
        return False

    def sparse_allreduce(self, gradient: Any, call: Call) -> Any:
        raise NotImplementedError

    def buckets(self, variables: list[Any], groups: Groups) -> list[list[int]]:
        """Several are of use only where one can leave while others are being computed."""
        return [list(range(len(variables)))]

    def key(self, variable: Any) -> Hashable:
        return id(variable)

    def kept_by_tapes(self) -> set[Hashable]:
        """The keys of the variables that a tape has treated as local."""
        return set()

    def scale(self, gradient: Any, factor: float) -> Any:
        return gradient * factor

    def mismatch(self, message: str) -> Exception:
        return _core.CollectiveError(message)

    def wait(self, pending: _core.Pending) -> None:
        """Raises the framework's own errors."""
        pending.wait()


def label_of(variable: Any) -> str:
    """The eager tensors of TensorFlow have no name."""
    return str(getattr(variable, "path", None) or getattr(variable, "name", "a tensor"))


def as_layers(layers: Any) -> list[Any]:
    group = [] if layers is None else layers if isinstance(layers, list | tuple) else [layers]
    if not all(hasattr(layer, "trainable_variables") for layer in group):
        raise ValueError(f"local_layers must be a layer or a list of layers, but is {layers!r}")
    return list(group)


@dataclass(eq=False)
class Reduction:
    """Gradients are matched between ranks by their places. One thread at a time."""

    tensors: Tensors
    options: Options
    scales_local_gradients: bool
    local_variables: list[Any] = field(default_factory=list)
    local_layers: list[Any] = field(default_factory=list)

    def local_keys(self) -> set[Hashable]:
        layers = [one for layer in self.local_layers for one in layer.variables]
        return {self.tensors.key(variable) for variable in (*self.local_variables, *layers)}

    def has_peers(self) -> bool:
        members = members_of(self.options.process_set)
        return len(members) > 1 and _core.placement().rank in members

    def align(self, gradients: Sequence[Any], variables: Sequence[Any], name: str) -> list[Any]:
        """Gives a gradient the form that it has on other ranks: zeros for None, dense for sparse.

        A trace cannot wait to hear of those, so there a difference is an error.
        """
        tensors, aligned = self.tensors, list(gradients)
        if self.options.sparse_as_dense:
            aligned = [None if one is None else tensors.densify(one) for one in aligned]
        if tensors.is_tracing():
            return aligned
        shared = self._shared(variables)
        forms = np.array([self._form(aligned[place]) for place in shared], np.uint8)
        set_id, labels = id_of(self.options.process_set), ["a flag for each variable"]
        pending = _core.allreduce([forms], None, Max, 1, 1, f"{name}.forms", set_id, True, labels)
        tensors.wait(pending)
        for place, form in zip(shared, forms, strict=True):
            gradient = aligned[place]
            if form != _ABSENT and gradient is None:
                aligned[place] = tensors.zeros(variables[place], is_sparse=form == _SPARSE)
            elif form == _DENSE:
                aligned[place] = tensors.densify(gradient)
        return aligned

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], name: str, is_scoped: bool = False
    ) -> list[Any]:
        """Takes aligned gradients."""
        tensors, options = self.tensors, self.options
        call = Call.of("allreduce", name, options.process_set).reducing(*options.arithmetic)
        is_compressed = options.compression is not NoneCompressor
        call = call.but(is_compressed=is_compressed, labels_may_differ=True, is_scoped=is_scoped)
        reduced, local = list(gradients), self.local_keys()
        for place, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if gradient is not None and tensors.key(variable) in local:
                if self.scales_local_gradients:
                    reduced[place] = tensors.scale(gradient, 1 / call.members)
            elif tensors.is_sparse(gradient):
                own = call.but(name=f"{name}.sparse{place}", labels=[label_of(variable)])
                reduced[place] = tensors.sparse_allreduce(gradient, own)
        for index, places in enumerate(self._buckets(variables)):
            dense = {place: gradients[place] for place in places}
            dense = {place: one for place, one in dense.items() if self._form(one) == _DENSE}
            # An empty tensor holds the place of any other, so that a mismatch is found and named.
            sent = [dense[place] if place in dense else tensors.placeholder() for place in places]
            labels = [label_of(variables[place]) for place in places]
            own = call.but(name=bucket_name(name, index), labels=labels)
            totals = with_compression(options.compression, sent, tensors.allreduce, own)
            for place, total in zip(places, totals, strict=True):
                if place in dense:
                    reduced[place] = total
        return reduced

    def _form(self, gradient: Any) -> int:
        return (
            _ABSENT if gradient is None else _SPARSE if self.tensors.is_sparse(gradient) else _DENSE
        )

    def _shared(self, variables: Sequence[Any]) -> list[int]:
        local, key = self.local_keys(), self.tensors.key
        return [place for place, variable in enumerate(variables) if key(variable) not in local]

    def _buckets(self, variables: Sequence[Any]) -> list[list[int]]:
        places = self._shared(variables)
        buckets = self.tensors.buckets([variables[place] for place in places], self.options.groups)
        return [[places[index] for index in bucket] for bucket in buckets if bucket]
