"""Keeps an optimizer from reducing again what a tape or an allreduce has reduced."""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel._basics import Max, Sum
from roundel._compiled import Call
from roundel._process_sets import id_of
from roundel._reduction import Reduction
from roundel.tensorflow._tensors import TENSORS, local_sources, unwrapped

# By id, since neither tensors nor variables can be hashed. With each goes its process set's id.
_gradients: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
_variables: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


def _key(value: Any, set_id: int) -> tuple[int, int]:
    return id(unwrapped(value)), set_id


def note_results(tensors: Sequence[Any], set_id: int) -> None:
    """Of an allreduce."""
    for tensor in tensors:
        _gradients[_key(tensor, set_id)] = tensor


def note_reduced(gradients: Sequence[Any], sources: Sequence[Any], reduction: Reduction) -> None:
    set_id, local = id_of(reduction.options.process_set), reduction.local_keys()
    note_results([gradient for gradient in gradients if gradient is not None], set_id)
    for source in sources:
        _variables[_key(source, set_id)] = unwrapped(source)
        local_sources.pop(TENSORS.key(source), None)
        if TENSORS.key(source) in local:
            local_sources[TENSORS.key(source)] = unwrapped(source)


def reduce_once(
    reduction: Reduction,
    gradients: list[Any],
    variables: Sequence[Any],
    name: str,
) -> list[Any]:
    """`reduction.reduce`, of the gradients that need it."""
    set_id = id_of(reduction.options.process_set)
    places = [
        place
        for place, (gradient, variable) in enumerate(zip(gradients, variables, strict=True))
        if _key(gradient, set_id) not in _gradients and TENSORS.key(variable) not in local_sources
    ]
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
            if own[index] is not None and _key(variable, set_id) in _variables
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
