"""The Backend for Keras on TensorFlow."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

import roundel._tensorflow as binding
from roundel._compiled import Call
from roundel._process_sets import ProcessSet
from roundel._seed_generators import offset_of_rank
from roundel._tensorflow.once import reduce_once as reduce
from roundel._tensorflow.tensors import TENSORS, as_written, unwrapped
from roundel.keras._backends import F

__all__ = ["TENSORS", "as_written", "binding", "reduce"]


def in_order(function: F) -> F:
    return function


def outside_trace(action: Callable[[], None], variables: list[Any]) -> None:
    # Variables that the first trace creates get their values before the second trace.
    with tf.init_scope():
        if all(unwrapped(variable).is_initialized() for variable in variables):
            action()


def check_traced(variables: list[Any], name: str, process_set: ProcessSet) -> None:
    """Variables have values here, so `outside_trace` can make them equal."""


def separate_noise() -> None:
    # The global seed is left alone, since tf.data may shuffle by it before the ranks take shards.
    graph = tf.compat.v1.get_default_graph()
    if tf.inside_function() and graph.seed is not None:
        graph.seed += offset_of_rank()


def allreduce(tensor: Any, op: int, name: str, process_set: ProcessSet) -> Any:
    call = Call.of("allreduce", name, process_set).reducing(op).but(is_scoped=True)
    return TENSORS.allreduce([tensor], call)[0]
