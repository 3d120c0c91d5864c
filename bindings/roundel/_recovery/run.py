"""The decorator `elastic.run`, which resumes a training function from its last commit."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from roundel import _core
from roundel._process_sets import global_process_set, id_of
from roundel._recovery.state import HostsUpdatedInterrupt, State

Result = TypeVar("Result")


def run(func: Callable[..., Result]) -> Callable[..., Result]:
    """Make `func(state, ...)` start from the last `state.commit()`, if the job has made one."""
    return run_fn(func, lambda: None)


def run_fn(func: Callable[..., Result], reset: Callable[[], object]) -> Callable[..., Result]:
    """`run`, with a function to call when `func` is tried again within this process."""

    @functools.wraps(func)
    def resume(state: State, *args: Any, **kwargs: Any) -> Result:
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be an elastic state, but is {state!r}")
        commit = state._resume_in(_identity_of(func))
        if commit is not None:
            state.on_reset()
        skips_sync, last_retry = False, None
        while True:
            try:
                if not skips_sync:
                    state.sync()
                if commit is not None:
                    state._adopt_own(commit.own, commit.size)
                    commit = None
                return func(state, *args, **kwargs)
            except _core.CollectiveError as error:
                is_stuck = last_retry == state._commit_count
                if "ROUNDEL_RESTART_COUNT" in os.environ or is_stuck or not _will_all_retry():
                    raise
                warnings.warn(f"going back to the last commit after: {error}", RuntimeWarning, 2)
                skips_sync, last_retry = False, state._commit_count
                state.restore()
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


def _will_all_retry() -> bool:
    """Whether every rank has had the error too. If not, one has exited or waits elsewhere."""
    try:
        work = _core.allgather(b"", "elastic retry", id_of(global_process_set))
        return work.wait_or_defer(_core.Defer.AS_LAST_RESORT)
    except _core.CollectiveError:
        return False
