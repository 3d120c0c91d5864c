"""A step of TensorFlow: alone, with Roundel, through a host callback, and with its strategy."""

import functools
import json
import os
import socket
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import roundel.numpy
import roundel.tensorflow as hvd
from benchmark.frameworks.workload import LEARNING_RATE, Way, loss_of, make_batch, make_model

Gradients = Callable[[tf.GradientTape, tf.Tensor, list[Any]], Any]
RATIOS = {
    "Step efficiency in TensorFlow": ("alone", "kernel"),
    "Step efficiency of MultiWorkerMirroredStrategy": ("alone", "strategy"),
    "Step time of that strategy over Roundel's": ("strategy", "kernel"),
    "Step time with a host callback over the kernel's": ("callback", "kernel"),
    "Time of 4 B with a host callback over the kernel's": ("small callback", "small kernel"),
}


def _own(tape: tf.GradientTape, loss: tf.Tensor, variables: list[Any]) -> Any:
    return tape.gradient(loss, variables)


def _by_kernel(tape: tf.GradientTape, loss: tf.Tensor, variables: list[Any]) -> Any:
    return hvd.DistributedGradientTape(tape).gradient(loss, variables)


def _call_back(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    def reduce(*arrays: Any) -> Any:
        return roundel.numpy.grouped_allreduce(arrays)

    means = tf.nest.flatten(tf.numpy_function(reduce, tensors, [one.dtype for one in tensors]))
    return [tf.ensure_shape(mean, own.shape) for mean, own in zip(means, tensors, strict=True)]


def _training(gradients: Gradients, strategy: Any = None) -> Way:
    strategy = strategy or tf.distribute.get_strategy()
    with strategy.scope():
        model, optimizer = make_model(), keras.optimizers.AdamW(LEARNING_RATE)
        optimizer.build(variables := model.trainable_variables)

    def step(inputs: tf.Tensor, targets: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = loss_of(targets, model(inputs)) / strategy.num_replicas_in_sync
        optimizer.apply(gradients(tape, loss, variables), variables)

    compiled = tf.function(lambda *batch: strategy.run(step, batch))
    is_alone = gradients is _own and strategy.num_replicas_in_sync == 1
    run = functools.partial(compiled, *map(tf.constant, make_batch()))
    return Way(run, None if is_alone else model.get_weights)


def _chain(allreduce: Callable[[list[tf.Tensor]], list[tf.Tensor]]) -> Way:
    compiled = tf.function(lambda x: functools.reduce(lambda x, _: allreduce(x), range(200), [x]))
    run = functools.partial(compiled, tf.constant([float(hvd.rank())]))
    return Way(run, run)


def _mirrored_strategy() -> Any:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        workers = hvd.allgather_object(f"127.0.0.1:{probe.getsockname()[1]}")
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def ways() -> dict[str, Way]:
    return {
        "strategy": _training(_own, _mirrored_strategy()),  # which must come before any tensor
        "alone": _training(_own),
        "kernel": _training(_by_kernel),
        "callback": _training(lambda *arguments: _call_back(_own(*arguments))),
        "small kernel": _chain(hvd.grouped_allreduce),
        "small callback": _chain(_call_back),
    }
