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
    """Start Roundel in this process, and connect it to the other ranks.

    Every rank calls this before it uses anything else. A script that was started without a launcher
    is a job of one rank. Call it before you create any tensor, layer or variable: if the host has
    several GPUs, it makes only this rank's GPU visible to TensorFlow.

    Args:
        comm: Makes a job of only some of the launched processes: a list of their ranks, in the new
            order, or an mpi4py communicator. Only those processes call `init()`.
        process_sets: `ProcessSet` objects to register. Every rank must pass the same list.
    """
    _start.start(comm, process_sets)
    gpus = tf.config.get_visible_devices("GPU")
    if len(gpus) < 2 or _basics.size() == 1:
        return
    try:
        tf.config.set_visible_devices(gpus[_basics.local_rank() % len(gpus)], "GPU")
    except RuntimeError:
        _callers.warn(
            "TensorFlow has started before init(), so each rank could not be given its own GPU, "
            "and all ranks on this host will compute on the first one. Call init() before "
            "creating any tensor, layer or variable."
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
    """Return the size of a process set as a tensor, which a graph evaluates each time it runs.

    Args:
        process_set_id: The `process_set_id` of a registered process set. The default is all ranks.
        name: A name for the node in the graph.
    """

    def size() -> int:
        if (process_set := _set_with(process_set_id)) is None:
            raise bridge.invalid(f"size_op: there is no process set {process_set_id!r}")
        return len(members_of(process_set))

    return _when_run(size, name)


@as_written
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return whether this rank is in a process set, as a tensor that a graph evaluates as it runs.

    Args:
        process_set_id: The `process_set_id` of a registered process set. The default is all ranks.
        name: A name for the node in the graph.

    Returns:
        A scalar that is 1 for a member and 0 for any other rank. It is -1 before `init()`, and -2
            if there is no such set.
    """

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
    """Return `rank()` as a tensor, which a graph evaluates each time it runs.

    Args:
        name: A name for the node in the graph.
    """
    return _when_run(_basics.rank, name)


@as_written
def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Return `local_rank()` as a tensor, which a graph evaluates each time it runs.

    Args:
        name: A name for the node in the graph.
    """
    return _when_run(_basics.local_rank, name)


@as_written
def local_size_op(name: str | None = None) -> tf.Tensor:
    """Return `local_size()` as a tensor, which a graph evaluates each time it runs.

    Args:
        name: A name for the node in the graph.
    """
    return _when_run(_basics.local_size, name)


@as_written
def join(process_set: ProcessSet = global_process_set) -> tf.Tensor:
    """Wait for the other ranks to run out of data too, without blocking their collectives.

    A rank calls this after its last batch. Until all ranks have called it, this rank takes part in
    their collectives with no data: it adds zeros to a sum, and no rows to an allgather. `Average`
    still divides by the number of all ranks.

    Args:
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        The rank that joined last, as a scalar tensor.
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
    """Send a Python object from one rank to all the others.

    It runs in Python, so inside a `tf.function` it runs only while that is traced.

    Args:
        obj: Anything that cloudpickle can serialize. It is ignored except on the root, so the other
            ranks may pass `None`.
        root_rank: The rank that sends. It is a global rank, even with a process set.
        session: Must be `None`, since TF1 sessions are not supported.
        name: Matches this call with the other ranks' calls of the same name, in any order. Unnamed
            calls are matched in the order in which they are made.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        The root's object. The root gets the original, and the other ranks get copies.
    """
    _refuse_session(session)
    return _objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Return a function that calls `broadcast_object()` on an object, with these arguments.

    Args:
        root_rank: The rank that sends. It is a global rank, even with a process set.
        session: Must be `None`, since TF1 sessions are not supported.
        name: Matches this call with the other ranks' calls of the same name, in any order. Unnamed
            calls are matched in the order in which they are made.
        process_set: The ranks that take part. The default is all ranks.
    """
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: Any,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Collect a Python object from every rank, and give all ranks the list.

    It runs in Python, so inside a `tf.function` it runs only while that is traced.

    Args:
        obj: Anything that cloudpickle can serialize.
        session: Must be `None`, since TF1 sessions are not supported.
        name: Matches this call with the other ranks' calls of the same name, in any order. Unnamed
            calls are matched in the order in which they are made.
        process_set: The ranks that take part. The default is all ranks.

    Returns:
        A copy of each rank's object, in rank order. A rank that is in `join()` gives `None`.
    """
    _refuse_session(session)
    return _objects.allgather_object(obj, name, process_set)


def _refuse_session(session: object) -> None:
    if session is not None:
        raise NotImplementedError(
            f"Roundel does not run in TF1 sessions, but session is {session!r}"
        )
