"""Keeps an optimizer from reducing again what a tape or an allreduce has reduced."""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel._basics import Max, Sum
from roundel._compiled import Call
from roundel._process_sets import id_of
from roundel._reduction import Reduction
from roundel._tensorflow.tensors import TENSORS, local_sources, unwrapped

# The results of allreduces, and the variables whose gradients a tape has reduced. The key is the
# object's id, since neither can be hashed, and its process set's id. An entry describes the
# program's object and lasts as long as that does, across shutdown() too.
_gradients: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
_variables: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


def _key(value: Any, set_id: int) -> tuple[int, int]:
    return id(unwrapped(value)), set_id


def note_results(tensors: Sequence[Any], set_id: int) -> None:
    """Remember that these tensors are the results of an allreduce."""
    for tensor in tensors:
        _gradients[_key(tensor, set_id)] = tensor


def note_reduced(gradients: Sequence[Any], sources: Sequence[Any], reduction: Reduction) -> None:
    """Remember what a tape has reduced, and which sources it has kept local."""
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
    """Call `reduction.reduce` on only those gradients that have not been reduced yet."""
    set_id = id_of(reduction.options.process_set)
    indices = [
        index
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True))
        if _key(gradient, set_id) not in _gradients and TENSORS.key(variable) not in local_sources
    ]
    if len(indices) < len(gradients) and all(gradients[index] is None for index in indices):
        return gradients
    own, theirs = [gradients[index] for index in indices], [variables[index] for index in indices]
    totals = reduction.reduce(own, theirs, name)
    # A gradient that was clipped after the tape is a new tensor. Averaging it again does no harm,
    # but summing it would. The only sign that it has been reduced is that the ranks agree on it.
    if reduction.options.op == Sum:
        call = Call.of("allreduce", f"{name}.agreement", reduction.options.process_set)
        suspects = [
            at
            for at, variable in enumerate(theirs)
            if own[at] is not None and _key(variable, set_id) in _variables
        ]
        if suspects:
            agree = _do_ranks_agree([own[at] for at in suspects], call)
            for at in suspects:
                totals[at] = tf.where(agree, TENSORS.densify(own[at]), TENSORS.densify(totals[at]))
    by_index = dict(zip(indices, totals, strict=True))
    return [by_index.get(index, gradient) for index, gradient in enumerate(gradients)]


def _do_ranks_agree(gradients: list[Any], call: Call) -> tf.Tensor:
    """Whether all ranks have the same gradients, judged by integer sums of their bits.

    Unlike a sum of floats, such a sum does not depend on the number of threads.
    """
    values = [one.values if TENSORS.is_sparse(one) else one for one in gradients]
    bits = [tf.cast(tf.bitcast(tf.cast(one, tf.float32), tf.int32), tf.int64) for one in values]
    sums = tf.stack([tf.reduce_sum(one) for one in bits])
    highest, lowest = TENSORS.allreduce([sums, -sums], call.reducing(Max))
    return tf.reduce_all(highest == -lowest)
