"""What Roundel relies on in each private name of TensorFlow."""

import tensorflow as tf

from roundel._compat import tensorflow as compat


def test_a_tape_differentiates_an_op_that_is_recorded_by_hand():
    source, result = tf.constant(3.0), tf.constant(-3.0)
    with tf.GradientTape() as tape:
        tape.watch(source)
        compat.record_gradient("Neg", [source], ("T", tf.float32), [result])
    assert float(tape.gradient(result, source)) == -1


def test_a_trace_knows_whether_xla_will_compile_it():
    seen = []
    for uses_xla in False, True:
        inner = tf.function(lambda: seen.append(compat.is_under_xla()), autograph=False)
        tf.function(inner.__call__, autograph=False, jit_compile=uses_xla).get_concrete_function()
    assert seen == [False, True]


def test_a_stateful_node_can_be_freed_from_the_order_of_the_trace():
    def waits_for_first(is_freed):
        nodes = []

        def body():
            for text in "first", "second":
                nodes.append(tf.raw_ops.PrintV2(input=text))
                if is_freed:
                    compat.run_independently(nodes[-1])

        tf.function(body, autograph=False).get_concrete_function()
        return nodes[0] in nodes[1].control_inputs

    assert (waits_for_first(False), waits_for_first(True)) == (True, False)


def test_a_graph_shows_whether_it_calls_a_compiled_function():
    seen = []

    @tf.function(autograph=False)
    def outer(x):
        for is_compiled in False, True:
            x = tf.function(lambda x: x + 1, jit_compile=is_compiled, autograph=False)(x)
            seen.append(compat.has_xla_calls())
        return x

    outer.get_concrete_function(tf.TensorSpec([]))
    assert seen == [False, True]
