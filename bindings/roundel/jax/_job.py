"""init() for JAX, and the wrapper that orders a blocking call after JAX's dispatched work."""

import atexit
import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from roundel import _core, _exit, _extras, _start
from roundel.jax._primitive import wait_for_dispatched

P = ParamSpec("P")
T = TypeVar("T")


@atexit.register  # registered after shutdown(), so it runs before it
def _wait_at_exit() -> None:
    try:
        wait_for_dispatched()
    except jax.errors.JaxRuntimeError as error:
        if not hasattr(sys, "last_value"):  # the program has not died of it
            traceback.print_exception(error)
            _exit.report(error)
            os._exit(1)  # by now there is no other way to change the status


def init(comm: _start.Comm = None, process_sets: _start.ProcessSets = None) -> None:
    """Start Roundel in this process, and connect it to the other ranks.

    Every rank calls this before it uses anything else. A script that was started without a launcher
    is a job of one rank. Call it before you create any array: if the host has GPUs, it gives JAX
    the one that belongs to this rank.

    Args:
        comm: Makes a job of only some of the launched processes: a list of their ranks, in the new
            order, or an mpi4py communicator. Only those processes call `init()`.
        process_sets: `ProcessSet` objects to register. Every rank must pass the same list.
    """
    _start.start(comm, process_sets)
    ordinal = None
    with contextlib.suppress(_core.CollectiveError):  # JAX may have no use for CUDA
        ordinal = _core.choose_gpu() if _core.placement().size > 1 else None
    if ordinal is None:
        return
    _extras.load_nccl()
    if jax.config.read("jax_cuda_visible_devices") != "all":
        return
    jax.config.update("jax_cuda_visible_devices", str(ordinal))
    # That comes too late if JAX has started.
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    if len(gpus) > 1:
        jax.config.update("jax_default_device", gpus[ordinal])


def in_order(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function first wait for the collectives that JAX has dispatched and not yet run."""

    @functools.wraps(function)
    def after_jax(*arguments: P.args, **options: P.kwargs) -> T:
        wait_for_dispatched()
        return function(*arguments, **options)

    return after_jax
