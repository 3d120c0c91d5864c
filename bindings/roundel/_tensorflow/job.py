"""init(), join(), the ranks and sizes as tensors, and the collectives on Python objects."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from roundel import _basics, _callers, _core, _objects, _start
from roundel._compat.tensorflow import is_under_xla
from roundel._process_sets import ProcessSet, global_process_set, members_of, registered
from roundel._tensorflow import bridge
from roundel._tensorflow.tensors import as_written

PROCESS_SET_ERROR_INIT = -1
PROCESS_SET_ERROR_UNKNOWN_SET = -2


def init(comm: _start.Comm = None, process_sets: _start.ProcessSets = None) -> None:
    """Start Roundel; every rank calls this. With no launcher, the job is this one process.

    Where TensorFlow sees several GPUs, it is left with the one that the local rank points at. The
    program may choose again, until it makes its first tensor.
    """
    _start.start(comm, process_sets)
    gpus = tf.config.get_visible_devices("GPU")
    if len(gpus) < 2 or _basics.size() == 1:
        return
    try:
        tf.config.set_visible_devices(gpus[_basics.local_rank() % len(gpus)], "GPU")
    except RuntimeError:
        _callers.warn(
            "TensorFlow has started before init(), and every rank on this host has all its GPUs "
            "and computes on the first. Call init() before making any tensor, layer or variable."
        )


def _when_run(fact: Callable[[], int], name: str | None) -> tf.Tensor:
    """Return `fact()` as a tensor, which a graph evaluates again each time that it runs."""
    if tf.executing_eagerly() or is_under_xla():
        return tf.constant(fact(), tf.int32, name=name)
    value = tf.numpy_function(lambda: np.int32(fact()), [], tf.int32, name=name)
    value.set_shape([])
    return value


def _set_with(process_set_id: int) -> ProcessSet | None:
    return next((one for one in registered() if one.process_set_id == process_set_id), None)


@as_written
def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """The size of a process set, as it is when the graph runs."""

    def size() -> int:
        if (process_set := _set_with(process_set_id)) is None:
            raise bridge.invalid(f"size_op: there is no process set {process_set_id!r}")
        return len(members_of(process_set))

    return _when_run(size, name)


@as_written
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 if this rank is a member, and 0 if not. It is -1 before `init`, and -2 for no such set."""

    def included() -> int:
        if not _core.is_initialized():
            return PROCESS_SET_ERROR_INIT
        process_set = _set_with(process_set_id)
        return (
            PROCESS_SET_ERROR_UNKNOWN_SET if process_set is None else bool(process_set.included())
        )

    return _when_run(lambda: int(included()), name)


@as_written
def rank_op(name: str | None = None) -> tf.Tensor:
    """`rank()`, as it is when the graph runs."""
    return _when_run(_basics.rank, name)


@as_written
def local_rank_op(name: str | None = None) -> tf.Tensor:
    """`local_rank()`, as it is when the graph runs."""
    return _when_run(_basics.local_rank, name)


@as_written
def local_size_op(name: str | None = None) -> tf.Tensor:
    """`local_size()`, as it is when the graph runs."""
    return _when_run(_basics.local_size, name)


@as_written
def join(process_set: ProcessSet = global_process_set) -> tf.Tensor:
    """Take part in the other ranks' collectives, with no data, until all have joined.

    Returns the rank that joined last.
    """
    last = functools.partial(_basics.join, process_set=process_set)
    if tf.executing_eagerly():
        return _when_run(last, None)
    bridge.check_graph_is_supported("join")
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies(
        [op for op in graph.get_operations() if op.type == bridge.OP_TYPE]
    ):
        joined = _when_run(last, "join")
    bridge.last_join[graph] = joined.op.name
    return joined


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the object of `root_rank`, which gets its own back. The others may pass None."""
    _refuse_session(session)
    return _objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object` as a function of the object alone."""
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: Any,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Return a copy of every rank's object, in rank order; None for a rank that has joined."""
    _refuse_session(session)
    return _objects.allgather_object(obj, name, process_set)


def _refuse_session(session: object) -> None:
    if session is not None:
        raise NotImplementedError(
            f"Roundel does not run in TF1 sessions, but session is {session!r}"
        )
