"""Copies and averages variables among the ranks. That is rare, so it goes through the host."""

from collections.abc import Hashable, Iterable
from typing import Any

import keras
import numpy as np

from roundel import _core
from roundel._compat.keras import passes_of
from roundel._compiled import Call
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, members_of
from roundel._reduction import label_of
from roundel.keras._backends import BACKEND
from roundel.numpy._framework import FRAMEWORK as NUMPY


def all_but(local: set[Hashable], variables: Iterable[Any]) -> list[Any]:
    """The variables whose keys are not in `local`."""
    return [variable for variable in variables if BACKEND.TENSORS.key(variable) not in local]


@BACKEND.in_order
def on_host(value: Any) -> np.ndarray[Any, Any]:
    is_keras = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
    return np.asarray(keras.ops.convert_to_numpy(value) if is_keras else value)


def is_built_everywhere(model: Any, process_set: ProcessSet) -> bool:
    is_built = model.built or (model.weights and all(layer.built for layer in model.layers))
    return all(gather_by_rank(bool(is_built), "fit", process_set).values())


@BACKEND.in_order
def gather_by_rank(value: Any, name: str, process_set: ProcessSet) -> dict[int, Any]:
    """Return each rank's `value`, by global rank, leaving out ranks that have joined."""
    values = zip(members_of(process_set), allgather_object([value], name, process_set), strict=True)
    return {rank: value[0] for rank, value in values if value is not None}


def copy_from(root: int, variables: list[Any], name: str, process_set: ProcessSet) -> list[str]:
    """Broadcast the variables, and return the labels of those that have changed on this rank."""
    call = Call.broadcast(root, name, process_set).but(labels_may_differ=True)
    counts = gather_by_rank(len(variables), name, process_set)
    if len(set(counts.values())) > 1:
        raise BACKEND.TENSORS.mismatch(
            f"{name}: the ranks have different numbers of variables, by rank: {counts}. Every rank "
            "must build the same model and optimizer"
        )
    sizes = [4 * int(np.prod(variable.shape)) for variable in variables]
    changed = []
    for indices in _core.cut_into_buckets(sizes, _core.bucket_size()):
        bucket = [variables[index] for index in indices]
        owns = [on_host(variable) for variable in bucket]
        roots = [np.empty_like(own, order="C") for own in owns]
        sources = [NUMPY.readable(own, False) for own in owns]
        targets = [NUMPY.writable(array, False) for array in roots]
        text = call.but(labels=[*map(label_of, bucket)]).text()
        BACKEND.TENSORS.wait(_core.start_call(text, sources, outputs=targets))
        for variable, own, value in zip(bucket, owns, roots, strict=True):
            if own.tobytes() != value.tobytes():
                variable.assign(value)
                changed.append(label_of(variable))
    return changed[::-1]


def copy_state_from(
    root: int,
    optimizer: Any,
    trainable: list[Any],
    local: set[Hashable],
    name: str,
    process_set: ProcessSet,
) -> list[str]:
    """`copy_from` for an optimizer's variables, which only some ranks may have built so far."""
    if any(gather_by_rank(optimizer.built, name, process_set).values()) and not optimizer.built:
        optimizer.build(trainable)
    # Only its name tells which variable a state variable belongs to.
    own = [one for one in trainable if BACKEND.TENSORS.key(one) in local]
    prefixes = tuple(label_of(variable).replace("/", "_") + "_" for variable in own)
    shared = [one for one in optimizer.variables if not one.name.startswith(prefixes)]
    # Between two updates, these hold each rank's own sum. A rank that is at another pass than the
    # root, as when only the root has loaded a checkpoint, has no sum of its own to keep.
    passes = int(on_host(passes_of(getattr(optimizer, "inner_optimizer", optimizer))))
    if len(set(gather_by_rank(passes, name, process_set).values())) == 1:
        shared = [one for one in shared if not one.name.endswith("gradient_accumulator")]
    return copy_from(root, shared, name, process_set)


def average(variables: list[Any], weight: float, name: str, process_set: ProcessSet) -> None:
    """Replace each variable by its mean over the ranks, in which this rank has `weight`."""
    if not variables:
        return
    totals = [weight * on_host(variable).astype(np.float64).ravel() for variable in variables]
    weights = np.array([weight], np.float64)
    call = Call.of("allreduce", name, process_set)
    call = call.but(labels=[*map(label_of, variables), "a weight"], labels_may_differ=True)
    arrays = [NUMPY.writable(array, False) for array in (*totals, weights)]
    BACKEND.TENSORS.wait(_core.start_call(call.text(), arrays))
    for variable, total in zip(variables, totals, strict=True):
        variable.assign((total / weights).reshape(variable.shape))
