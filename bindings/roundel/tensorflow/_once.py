"""Keeps an optimizer from reducing again what a distributed tape has reduced."""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel._basics import Max, Sum
from roundel._compiled import Call
from roundel._reduction import Reduction
from roundel.tensorflow._tensors import TENSORS, unwrapped

# By id, since neither tensors nor variables can be hashed. With each goes its process set's id.
_gradients: weakref.WeakValueDictionary[tuple[int, Any], Any] = weakref.WeakValueDictionary()
_variables: weakref.WeakValueDictionary[tuple[int, Any], Any] = weakref.WeakValueDictionary()


def _key(value: Any, reduction: Reduction) -> tuple[int, Any]:
    return id(unwrapped(value)), reduction.options.process_set.process_set_id


def note_reduced(gradients: Sequence[Any], sources: Sequence[Any], reduction: Reduction) -> None:
    for gradient, source in zip(gradients, sources, strict=True):
        if gradient is not None:
            _gradients[_key(gradient, reduction)] = gradient
            _variables[_key(source, reduction)] = unwrapped(source)


def reduce_once(
    reduction: Reduction,
    gradients: list[Any],
    variables: Sequence[Any],
    name: str,
) -> list[Any]:
    """`reduction.reduce`, of the gradients that need it."""
    is_due = [one is None or _key(one, reduction) not in _gradients for one in gradients]
    places = [place for place, due in enumerate(is_due) if due]
    if len(places) < len(gradients) and all(gradients[place] is None for place in places):
        return gradients
    own, theirs = [gradients[place] for place in places], [variables[place] for place in places]
    totals = reduction.reduce(own, theirs, name)
    # A gradient that was clipped after the tape is a new tensor. To average it again does no harm,
    # but to sum it would, and the only sign is that the ranks agree on it.
    if reduction.options.op == Sum:
        call = Call.of("allreduce", f"{name}.agreement", reduction.options.process_set)
        suspects = [
            index
            for index, variable in enumerate(theirs)
            if own[index] is not None and _key(variable, reduction) in _variables
        ]
        if suspects:
            agree = _do_ranks_agree([own[index] for index in suspects], call)
            for index in suspects:
                totals[index] = tf.where(
                    agree, TENSORS.densify(own[index]), TENSORS.densify(totals[index])
                )
    by_place = dict(zip(places, totals, strict=True))
    return [by_place.get(place, gradient) for place, gradient in enumerate(gradients)]


def _do_ranks_agree(gradients: list[Any], call: Call) -> tf.Tensor:
    """By a sum of the bits, which unlike one of floats does not depend on the number of threads."""
    values = [one.values if TENSORS.is_sparse(one) else one for one in gradients]
    bits = [tf.cast(tf.bitcast(tf.cast(one, tf.float32), tf.int32), tf.int64) for one in values]
    sums = tf.stack([tf.reduce_sum(one) for one in bits])
    highest, lowest = TENSORS.allreduce([sums, -sums], call.reducing(Max))
    return tf.reduce_all(highest == -lowest)
