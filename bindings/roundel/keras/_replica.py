"""One rank's side of a distributed optimizer."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import ops

from roundel import _session
from roundel._basics import Max
from roundel._compat.keras import accumulators_of, passes_of, variables_of
from roundel._reduction import Reduction
from roundel.keras import _step
from roundel.keras._agreement import Agreement
from roundel.keras._backends import BACKEND

# An optimizer may pass gradients on to others, which may be distributed too.
_is_applying = contextvars.ContextVar("is_applying", default=False)


def replica_of(optimizer: Any) -> "Replica | None":
    """The Replica of a distributed optimizer, or else None.

    It is on a loss scaler's inner optimizer, so that it sees gradients after they are unscaled.
    """
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return getattr(getattr(inner, "apply", None), "replica", None)


class Replica:
    """Hooks one optimizer's apply() to reduce its gradients. It is for one thread at a time."""

    def __init__(self, optimizer: Any, reduction: Reduction, weight_of_a_pass: int) -> None:
        self.optimizer = optimizer
        self.reduction = reduction
        self.agreement = Agreement(optimizer, reduction, self.name)
        self.weight_of_a_pass = weight_of_a_pass
        self.is_in_own_loop = False  # whether its last gradients came from outside Keras's trainer
        self._names = _session.current.names
        self._name = ""

    def hook(self, outer: Any) -> None:
        """Replace apply() on the object, so that its class and its saved form stay stock.

        `outer` is the optimizer as the program has it, which may be a loss scaler around ours.
        """

        @BACKEND.as_written
        def apply(grads: Any, trainable_variables: Any = None) -> Any:
            if _is_applying.get() or len(grads) == 0:
                return stock(self.optimizer, grads, trainable_variables)
            return self._apply(stock, list(grads), trainable_variables)

        stock = type(self.optimizer).apply
        apply.replica = self  # type: ignore[attr-defined]
        self.optimizer.apply = apply
        self.optimizer.register_local_var = outer.register_local_var = self.register_local_var

    def hook_copy(self, optimizer: Any, weights: Iterable[tuple[Any, Any]]) -> None:
        """Hook a deep copy of the optimizer. `weights` pairs a model's with those of its copy."""
        key, local = BACKEND.TENSORS.key, self.reduction.local_keys()
        copies = [copy for original, copy in weights if key(original) in local]
        reduction = dataclasses.replace(
            self.reduction, local_variables=[*self.reduction.local_variables, *copies]
        )
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        Replica(inner, reduction, self.weight_of_a_pass).hook(optimizer)

    def register_local_var(self, var: Any) -> None:
        """Leave this variable's gradient unreduced."""
        self.reduction.local_variables.append(var)

    def name(self) -> str:
        # The variables' names are left out, since Keras numbers them by all that this rank has
        # built.
        if not self._name:
            stem = self._names.stem_of(self.reduction.options.process_set.ranks, [])
            self._name = self._names.next_optimizer(stem)
        return self._name

    def is_finite_everywhere(self, is_finite: Any) -> Any:
        overflows = ops.cast(ops.logical_not(is_finite), "int32")
        process_set = self.reduction.options.process_set
        return ops.equal(
            BACKEND.allreduce(overflows, Max, f"{self.name()}.overflow", process_set), 0
        )

    def _apply(self, stock: Callable[..., Any], gradients: list[Any], given: Any) -> Any:
        optimizer = self.optimizer
        variables = list(variables_of(optimizer) if given is None else given)
        if len(variables) != len(gradients):
            if given is None:
                return stock(optimizer, gradients)  # Keras raises a clear error for this
            raise ValueError(f"there are {len(gradients)} gradients for {len(variables)} variables")
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(variables)
        has_peers = self.reduction.has_peers()
        self.is_in_own_loop = _step.current.get() is None
        if has_peers and self.is_in_own_loop:
            BACKEND.separate_noise()
        if has_peers and not self.agreement.is_synced:
            self.agreement.sync_weights_from_step()
        if has_peers:
            gradients = self.reduction.align(gradients, variables, self.name())
        if self.weight_of_a_pass != 1:  # Keras takes the mean of the passes
            scale = functools.partial(BACKEND.TENSORS.scale, factor=self.weight_of_a_pass)
            gradients = [None if one is None else scale(one) for one in gradients]
        if has_peers and optimizer.gradient_accumulation_steps:
            gradients = self._reduce_on_last_pass(gradients, variables)
        elif has_peers:
            gradients = BACKEND.reduce(self.reduction, gradients, variables, self.name())
        before = _is_applying.set(True)
        try:
            return stock(optimizer, gradients, variables)
        finally:
            _is_applying.reset(before)

    def _reduce_on_last_pass(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        """On an accumulation's last pass, take the sums out of Keras and return them reduced."""
        optimizer, tensors = self.optimizer, BACKEND.TENSORS
        if any(getattr(variable, "overwrite_with_gradient", False) for variable in variables):
            raise ValueError(
                "float8 training cannot be distributed together with gradient accumulation. "
                "Leave out backward_passes_per_step and gradient_accumulation_steps"
            )
        indices = [index for index, gradient in enumerate(gradients) if gradient is not None]
        owns = [tensors.densify(gradients[index]) for index in indices]
        sums = accumulators_of(optimizer, [variables[index] for index in indices])

        def reduce_sums() -> list[Any]:
            totals = {
                index: ops.add(own, so_far)
                for index, own, so_far in zip(indices, owns, sums, strict=True)
            }
            sent = [totals.get(index) for index in range(len(gradients))]
            reduced = BACKEND.reduce(self.reduction, sent, variables, self.name())
            return [reduced[index] for index in indices]

        passes = optimizer.gradient_accumulation_steps
        is_last = ops.equal(ops.mod(ops.add(passes_of(optimizer), 1), passes), 0)
        results = dict(zip(indices, ops.cond(is_last, reduce_sums, lambda: owns), strict=True))
        for so_far in sums:
            so_far.assign(ops.where(is_last, ops.zeros_like(so_far.value), so_far.value))
        return [results.get(index) for index in range(len(gradients))]
