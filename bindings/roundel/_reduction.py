"""Reduces a finished list of gradients, for TensorFlow's tape and for Keras."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from roundel import _core
from roundel._compiled import Call
from roundel._compression import NoneCompressor, with_compression
from roundel._core import Form
from roundel._naming import bucket_name
from roundel._options import Groups, Options
from roundel._process_sets import id_of, members_of


class Tensors:
    """The operations that a Reduction needs of a framework.

    The defaults suit a framework that has no sparse gradients, and no overlap with backward.
    """

    def is_tracing(self) -> bool:
        raise NotImplementedError

    def allreduce(self, tensors: list[Any], call: Call) -> list[Any]:
        raise NotImplementedError

    def densify(self, gradient: Any) -> Any:
        """Return the gradient as a dense tensor, which it may be already."""
        raise NotImplementedError

    def placeholder(self) -> Any:
        """A tensor with no elements."""
        raise NotImplementedError

    def zeros(self, variable: Any, is_sparse: bool) -> Any:
        """Return a zero gradient for the variable. It is not called while tracing."""
        raise NotImplementedError

    def is_sparse(self, gradient: Any) -> bool:
        return False

    def sparse_allreduce(self, gradient: Any, call: Call) -> Any:
        raise NotImplementedError

    def buckets(self, variables: list[Any], groups: Groups) -> list[list[int]]:
        """Return the indices in each bucket. Several help only if they can overlap backward."""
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

    def wait(self, work: _core.Work) -> None:
        """Wait for an operation, and raise its failure as the framework's own error."""
        work.wait()


def label_of(variable: Any) -> str:
    """A variable's name, for errors. The eager tensors of TensorFlow have none."""
    return str(getattr(variable, "path", None) or getattr(variable, "name", "a tensor"))


def as_layers(layers: Any) -> list[Any]:
    listed = [] if layers is None else layers if isinstance(layers, list | tuple) else [layers]
    if not all(hasattr(layer, "trainable_variables") for layer in listed):
        raise ValueError(f"local_layers must be a layer or a list of layers, but is {layers!r}")
    return list(listed)


@dataclass(eq=False)
class Reduction:
    """Reduces lists of gradients, which ranks match by index. It is for one thread at a time."""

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
        """Give each gradient the form that it has on other ranks: zeros for None, dense for sparse.

        A trace cannot wait for the other ranks' forms, so there a difference is an error later.
        """
        tensors, aligned = self.tensors, list(gradients)
        if self.options.sparse_as_dense:
            aligned = [None if one is None else tensors.densify(one) for one in aligned]
        if tensors.is_tracing():
            return aligned
        shared = self._shared(variables)
        vote = _core.Vote([self._form(aligned[index]) for index in shared])
        tensors.wait(vote.cast(name, id_of(self.options.process_set)))
        for index, form in zip(shared, vote.forms(), strict=True):
            gradient = aligned[index]
            if form != Form.ABSENT and gradient is None:
                aligned[index] = tensors.zeros(variables[index], is_sparse=form == Form.SPARSE)
            elif form == Form.DENSE:
                aligned[index] = tensors.densify(gradient)
        return aligned

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], name: str, is_scoped: bool = False
    ) -> list[Any]:
        """Return the reduced gradients. They must have been through `align()`."""
        tensors, options = self.tensors, self.options
        call = Call.of("allreduce", name, options.process_set).reducing(*options.arithmetic)
        is_compressed = options.compression is not NoneCompressor
        call = call.but(is_compressed=is_compressed, labels_may_differ=True, is_scoped=is_scoped)
        reduced, local = list(gradients), self.local_keys()
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if gradient is not None and tensors.key(variable) in local:
                if self.scales_local_gradients:
                    reduced[index] = tensors.scale(gradient, 1 / call.group_size)
            elif tensors.is_sparse(gradient):
                own = call.but(name=f"{name}.sparse{index}", labels=[label_of(variable)])
                reduced[index] = tensors.sparse_allreduce(gradient, own)
        for number, indices in enumerate(self._buckets(variables)):
            dense = {index: gradients[index] for index in indices}
            dense = {index: one for index, one in dense.items() if self._form(one) == Form.DENSE}
            # A missing or sparse gradient is sent as an empty tensor, so that the runtime finds and
            # names a mismatch with another rank.
            sent = [dense[index] if index in dense else tensors.placeholder() for index in indices]
            labels = [label_of(variables[index]) for index in indices]
            own = call.but(name=bucket_name(name, number), labels=labels)
            totals = with_compression(options.compression, sent, tensors.allreduce, own)
            for index, total in zip(indices, totals, strict=True):
                if index in dense:
                    reduced[index] = total
        return reduced

    def _form(self, gradient: Any) -> Form:
        if gradient is None:
            return Form.ABSENT
        return Form.SPARSE if self.tensors.is_sparse(gradient) else Form.DENSE

    def _shared(self, variables: Sequence[Any]) -> list[int]:
        local, key = self.local_keys(), self.tensors.key
        return [index for index, variable in enumerate(variables) if key(variable) not in local]

    def _buckets(self, variables: Sequence[Any]) -> list[list[int]]:
        indices = self._shared(variables)
        buckets = self.tensors.buckets([variables[index] for index in indices], self.options.groups)
        return [[indices[number] for number in bucket] for bucket in buckets if bucket]
