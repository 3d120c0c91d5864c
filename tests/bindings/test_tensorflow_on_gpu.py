"""TensorFlow's kernel for GPUs, which a label puts on the CPU, whose memory the simulation uses."""

from support import launch

PROGRAM = """
import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tensorflow as tf

import roundel.tensorflow as hvd
from roundel import _core

simulation = ctypes.CDLL(None)
simulation.simulated_violations.restype = ctypes.c_char_p
simulation.simulated_new_stream.restype = ctypes.c_void_p
hvd.init()
simulation.simulated_set_device(hvd.rank())
_core.register_gpu_kernel("CPU", "simulated")
secret_stream = ctypes.c_void_p(simulation.simulated_new_stream())
one_gpu = SimpleNamespace(name="/CPU:0")
weights = [tf.Variable(np.zeros(count, np.float32)) for count in (300, 5, 70)]


def gradients(scale):
    with tf.GradientTape() as tape:
        loss = scale * sum(map(tf.reduce_sum, weights))
    with tf.compat.v1.get_default_graph()._kernel_label_map({"RoundelCollective": "simulated"}):
        return hvd.DistributedGradientTape(tape).gradient(loss, weights)


with (
    mock.patch("tensorflow.config.list_logical_devices", lambda _: [one_gpu]),
    mock.patch("tensorflow.test.is_built_with_cuda", lambda: True),
):
    step = tf.function(gradients, autograph=False).get_concrete_function(tf.TensorSpec([]))
for scale in 1.0, 3.0:
    # It returns only if the kernel has waited for the GPU, and that for all its earlier work.
    finished, one = ctypes.pointer(ctypes.c_int(0)), ctypes.pointer(ctypes.c_int(1))
    simulation.simulated_delay(secret_stream, 200)
    simulation.simulated_copy(secret_stream, finished, one, ctypes.c_size_t(4))
    means = step(tf.constant(scale * (1 + hvd.rank())))
    assert finished[0] == 1
    assert np.concatenate(means).tolist() == [1.5 * scale] * 375
assert _core.uses_nccl() and simulation.simulated_violations() == b""
print("through NCCL")
"""


def test_a_graphs_gradients_go_through_nccl_behind_all_the_gpus_work(tmp_path):
    variables = launch.simulating_gpus(tmp_path) | {"ROUNDEL_BUCKET_SIZE": "200"}
    output = launch.succeed(launch.python_on(2, "-c", PROGRAM), variables)
    assert output.count("through NCCL") == 2
