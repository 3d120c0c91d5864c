"""The decorator `elastic.run`, which resumes a training function from its last commit."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from roundel import _core
from roundel._objects import blocks_of
from roundel._process_sets import global_process_set, id_of
from roundel._recovery.state import HostsUpdatedInterrupt, State

Result = TypeVar("Result")


def run(func: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate a training function so that it resumes from its last commit after a restart.

    The function first gets the values of the last `state.commit()`, if there is one, and the state
    is synchronized between the ranks. Commits are files in the state folder, which `roundel run`
    provides with `--max-restarts` or `--state-dir`. A restart runs the script again from the top,
    so the code before the call must be safe to repeat.

    ```python
    @hvd.elastic.run
    def train(state):
        while state.epoch < 90:
            train_one_epoch()
            state.epoch += 1
            state.commit()


    train(hvd.elastic.ObjectState(epoch=0))
    ```

    Args:
        func: The training function. Its first argument is a `State`.

    Returns:
        A function with the same arguments and result. Every rank must call it.
    """
    return run_fn(func, lambda: None)


def run_fn(func: Callable[..., Result], reset: Callable[[], object]) -> Callable[..., Result]:
    """`run`, with a function to call when `func` is tried again within this process."""

    @functools.wraps(func)
    def resume(state: State, *args: Any, **kwargs: Any) -> Result:
        if not isinstance(state, State):
            raise TypeError(
                "the first argument of a function with @elastic.run must be an elastic state, "
                f"such as a TorchState, but is {state!r}"
            )
        adopt_own = state._resume_in(_identity_of(func))
        if adopt_own is not None:
            state.on_reset()
        skips_sync, last_retry, has_resumed = False, None, adopt_own is not None
        while True:
            try:
                if not skips_sync:
                    state._sync_all_but_own()
                if adopt_own is not None:
                    adopt_own()
                    adopt_own = None
                result = func(state, *args, **kwargs)
                state._note_return()
                return result
            except _core.CollectiveError as error:
                is_stuck = last_retry == state._commit_count
                if "ROUNDEL_RESTART_COUNT" in os.environ or is_stuck:
                    raise
                if not (counts := _commit_counts_of_all(state._commit_count)):
                    raise
                warnings.warn(
                    f"going back to the last commit after this error: {error}", RuntimeWarning, 2
                )
                skips_sync, last_retry = False, state._commit_count
                # With no commit yet, the saved values date from before the first sync.
                is_initial = counts == {0} and not has_resumed
                state._go_back_to_commit(len(counts) == 1 and not is_initial)
            except HostsUpdatedInterrupt as interrupt:
                if state._is_moving:
                    _core.ask_for_restart()
                    raise SystemExit(os.EX_TEMPFAIL) from None
                skips_sync = interrupt.skip_sync
            reset()
            state.on_reset()

    return resume


def _identity_of(func: Callable[..., object]) -> Hashable:
    """A key that stays the same if a loop defines the function again, whatever its name."""
    func = inspect.unwrap(func)
    if isinstance(func, functools.partial):
        return _identity_of(func.func)
    return getattr(func, "__code__", None) or type(func).__qualname__


def _commit_counts_of_all(own: int) -> set[int]:
    """Gather the ranks' commit counts. The set is empty unless every rank has had the error too."""
    try:
        work = _core.allgather(str(own).encode(), "elastic retry", id_of(global_process_set))
        if not work.wait_or_defer(_core.Defer.AS_LAST_RESORT):
            return set()
    except _core.CollectiveError:
        return set()
    return {int(bytes(block) or -1) for block in blocks_of(work)}
