"""The private names of TensorFlow, from 2.16 on."""

from typing import Any

import tensorflow as tf

# Tells the active gradient tapes of an op: (op type, inputs, attributes, outputs).
record_gradient = tf.__internal__.record_gradient


def is_under_xla() -> bool:
    """Whether the graph that is being traced will be compiled by XLA."""
    from tensorflow.python.ops import control_flow_util

    if tf.__internal__.get_enclosing_xla_context() is not None:
        return True
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def has_xla_calls() -> bool:
    """Whether the graph that is being traced calls a function that XLA compiles."""
    calls = tf.compat.v1.get_default_graph().get_operations()
    nodes = (one.node_def for one in calls if one.type.endswith("PartitionedCall"))
    return any("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b for node in nodes)


def run_independently(node: Any) -> None:
    """Exempts a stateful node from tf.function's automatic control dependencies."""
    if (manager := getattr(node.graph, "experimental_acd_manager", None)) is not None:
        manager.run_independently(node)
