"""Says whether a graph's gradients can stay on the GPU, and so go through NCCL."""

import tensorflow as tf

from roundel import _core, _extras
from roundel._compat.tensorflow import has_xla_calls

CPU = "/CPU:0"


def device_for_gradients(gradients: list[tf.Tensor]) -> str:
    """The device of the graph's node that reduces them."""
    gpus = tf.config.list_logical_devices("GPU")
    is_usable = len(gpus) == 1 and tf.test.is_built_with_cuda() and _core.can_follow_all_streams()
    # TensorFlow keeps some integers in host memory, even on a GPU.
    if not (is_usable and all(gradient.dtype.is_floating for gradient in gradients)):
        return CPU
    # XLA captures CUDA graphs as it runs, and CUDA cannot follow all streams while one captures.
    if tf.config.optimizer.get_jit() or has_xla_calls():
        return CPU
    _extras.load_nccl()
    return str(gpus[0].name)
