"""State and ObjectState: what an elastic job saves, and resumes from."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

from roundel import _basics, _core
from roundel._objects import broadcast_object
from roundel._recovery import commits, differences, randomness, records
from roundel._recovery.commits import Commit, Commits
from roundel._recovery.together import on_all_ranks
from roundel._recovery.values import Snapshots, keeping_parameters


class HostsUpdatedInterrupt(RuntimeError):  # noqa: N818 - Horovod's name
    """Raised by `commit()` or `check_host_updates()` when the hosts of an elastic job change."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class State:
    """The base class for the state that an elastic job commits and resumes from.

    Most programs use `TorchState` or `ObjectState`. A subclass of your own defines `save()`,
    `restore()` and `sync()`. A restart brings back the attributes that its `save()` has assigned
    to, and then calls `restore()`.

    Args:
        bcast_object: A function that returns rank 0's copy of an object. Most programs keep the
            default.
        get_rank: A function that returns this rank. Most programs keep the default.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = _basics.rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._has_notice = False  # on_hosts_updated() has been called
        self._is_moving = False  # the launcher has other hosts for the job
        self._has_just_written = False
        self._commit_count = 0
        self._commits: Commits | None = None  # of the `@run` function that last got this state
        self._commits_by_function: dict[Hashable, Commits | None] = {}
        self._assigned_by_save: set[str] = set()
        self._from_rank_0: Collection[str] = ()
        self._unsynced: Collection[str] = ()  # the entries that the next sync() leaves alone
        self._at_return: dict[str, str] | None = None  # fingerprints, as the last function ended

    def commit(self) -> None:
        """Record the current values as the point to resume from. Every rank must call this.

        It calls `save()`, writes a file if the job has a state folder, and then calls
        `check_host_updates()`. Files are written only once a function with `@run` has been called
        with this state. All ranks wait for the write, so commit every minute or so, and not at
        every step.
        """
        self._save_and_write()
        self._has_just_written = True  # not an argument, since subclasses override the check
        try:
            self.check_host_updates()
        finally:
            self._has_just_written = False

    def check_host_updates(self) -> None:
        """Move the job to its new hosts, if they have changed. Every rank must call this.

        It writes nothing unless they have, so it can be called more often than `commit()`.

        Raises:
            HostsUpdatedInterrupt: The hosts have changed. Do not catch it, since `@run` does, and
                restarts the job.
        """
        news = self._has_notice, self._commits is not None and _core.have_hosts_changed()
        self._has_notice = False
        has_notice, self._is_moving = broadcast_object(news, 0, "check_host_updates")
        # Save here, since by the time the interrupt is caught it has ended the loader's pass.
        if self._is_moving and not self._has_just_written:
            self._save_and_write()
        if has_notice or self._is_moving:
            raise HostsUpdatedInterrupt(skip_sync=False)

    def on_hosts_updated(self, timestamp: object, update_res: object) -> None:
        """Make the next `check_host_updates()` raise. Only a call on rank 0 has any effect.

        Args:
            timestamp: Ignored.
            update_res: Ignored.
        """
        self._has_notice = True

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Add functions to call whenever the job resumes, perhaps with another number of ranks.

        Args:
            callbacks: Functions without arguments, such as one that scales the learning rate by
                `size()`.
        """
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Call `reset()` and then the registered callbacks. `@run` calls this on resuming."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def save(self) -> None:
        """Keep the current values in attributes, for `restore()`. A subclass must define this."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to the values of the last `save()`. A subclass must define this."""
        raise NotImplementedError

    def sync(self) -> None:
        """Give every rank the values of rank 0. A subclass must define this."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapt to a new number of ranks. It does nothing unless a subclass overrides it."""

    # What commit() and run.py are made of. An "entry" is one named value in a commit.

    def _save_and_write(self) -> None:
        before = dict(vars(self))
        self.save()
        self._assigned_by_save |= {
            name
            for name, value in vars(self).items()
            if name not in before or before[name] is not value
        }
        self._commit_count += 1
        if self._commits is not None:
            entries, own, sources = on_all_ranks(self._describe, commits.NAME)
            own |= differences.describe(entries, self._may_differ(), commits.NAME)
            self._commits.write(entries, own, sources)

    def _resume_in(self, function: Hashable) -> Callable[[], None] | None:
        """At the first call of a `@run` function, restore its last commit, if it has one.

        Returns a function that restores this rank's random generators and loaders, or None if
        nothing was restored. Call it after `sync()`, which could draw random numbers.
        """
        is_first_call = function not in self._commits_by_function
        if is_first_call:
            self._commits_by_function[function] = Commits.open()
        self._commits = self._commits_by_function[function]
        if self._commits is None or not is_first_call:
            return None
        with self._commits.read() as commit:
            if commit is None:
                return None
            block, found = commit.blocks[0], commit.found
            differing = block.get("differing", {})
            waived = self._waived(differing, found.size != _core.placement().size)
            commit.entries = differences.resolve(commit.entries, block, waived, found)
            self._adopt(commit)
        self.restore()
        self._unsynced = differing.keys() - waived
        return lambda: self._adopt_own(block, found.size)

    def _note_return(self) -> None:
        """Remember the entries as a `@run` function ends, in case another one follows."""
        self._at_return = self._fingerprints()

    def _sync_all_but_own(self) -> None:
        """Call `sync()`, leaving out the entries of which each rank is to keep its own value."""
        if (before := self._at_return) is not None:
            # Ranks keep their values from the last function, unless rank 0 has changed one since.
            now, self._at_return = self._fingerprints(), None
            same = {name for name, one in now.items() if before.get(name) == one}
            own = broadcast_object(same - self._waived({}, False), 0, "sync")
            self._unsynced = own.union(self._unsynced)
        try:
            self.sync()
        finally:
            self._unsynced = ()

    def _go_back_to_commit(self, is_same_everywhere: bool) -> None:
        """Restore after an error. If all ranks go back to one commit, no entry needs a sync."""
        self.restore()
        self._unsynced = set(self._names()) - self._waived({}, False) if is_same_everywhere else ()

    # Hooks that ObjectState and TorchState override.

    def _names(self) -> Collection[str]:
        """The names of the entries that the constructor was given."""
        return ()

    def _fingerprints(self) -> dict[str, str]:
        """A hash of each entry that ranks may keep apart between two `@run` functions."""
        return {}

    def _waived(self, differing: Mapping[str, bool], is_resized: bool) -> set[str]:
        """The names of the entries for which every rank takes rank 0's value on resuming."""
        dropped = set(differing) - {*self._names(), commits.ATTRIBUTES}
        return dropped.union(self._from_rank_0)

    def _may_differ(self) -> Callable[[str, tuple[Any, ...]], bool]:
        """A test of whether ranks may differ at (entry, keys) and still resume at another size.

        They may in what a subclass's own `save()` keeps, since its `sync()` then decides.
        """
        return lambda name, _: name == commits.ATTRIBUTES

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any], records.Sources]:
        """Return what a commit holds: the entries, this rank's private state, and tensor data."""
        if not self._assigned_by_save and not isinstance(self, ObjectState):
            warnings.warn(
                f"{type(self).__name__}.save() has assigned to no attribute, so a restart would "
                "restore nothing. Make save() store its copy in an attribute, as in self._saved "
                "= ...",
                RuntimeWarning,
                stacklevel=1,
            )
        attributes = {name: vars(self)[name] for name in sorted(self._assigned_by_save)}
        return {commits.ATTRIBUTES: attributes}, {"random": randomness.global_state()}, {}

    def _adopt(self, commit: Commit) -> None:
        """Make a commit's entries the last save, which `restore()` then goes back to."""
        vars(self).update(commit.entries[commits.ATTRIBUTES])
        self._assigned_by_save |= commit.entries[commits.ATTRIBUTES].keys()

    def _adopt_own(self, own: Any, saved_size: int) -> None:
        """Restore this rank's private state, which `_describe()` has returned."""
        state = randomness.for_this_rank(own["random"], saved_size, randomness.global_state)
        randomness.set_global_state(state)


class ObjectState(State):
    """An elastic state of plain Python values, such as the epoch and the best score.

    A restart gives each rank its own values back. If they differed between ranks, resuming with
    another number of ranks raises `ValueError`, unless `from_rank_0` names them.

    ```python
    state = hvd.elastic.ObjectState(epoch=0, best=None, from_rank_0=["best"])
    state.epoch += 1
    state.commit()
    ```

    Args:
        bcast_object: A function that returns rank 0's copy of an object. Most programs keep the
            default.
        get_rank: A function that returns this rank. Most programs keep the default.
        from_rank_0: The names of the values for which every rank takes rank 0's on resuming.
        **kwargs: The initial values, each of which becomes an attribute. They must be picklable.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = _basics.rank,
        *,
        from_rank_0: Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._from_rank_0 = differences.checked_names(from_rank_0, kwargs)
        self._saved_state = kwargs
        self._snapshots = Snapshots()
        self._snapshots.take(kwargs)
        vars(self).update(kwargs)

    def save(self) -> None:
        """Remember the attributes' current values."""
        self._saved_state.update({name: getattr(self, name) for name in self._saved_state})
        self._snapshots.take(self._saved_state)

    def restore(self) -> None:
        """Set the attributes to the values of the last `save()`."""
        self._snapshots.undo_changes(self._saved_state)
        vars(self).update(self._saved_state)

    def sync(self) -> None:
        """Give every rank the values that rank 0 has last saved."""
        if self._saved_state:
            saved = self._saved_state
            shared = {name: one for name, one in saved.items() if name not in self._unsynced}
            self._take_values(self._bcast_object(shared))
            vars(self).update(self._saved_state)

    def _take_values(self, copies: Mapping[str, Any]) -> None:
        """Make values that have come from rank 0 or from a file the last save."""
        for name, copy in copies.items():
            self._saved_state[name] = keeping_parameters(self._saved_state.get(name), copy)
        self._snapshots.take(self._saved_state)

    def _names(self) -> Collection[str]:
        return list(self._saved_state)

    def _fingerprints(self) -> dict[str, str]:
        found = {}
        for name, value in self._saved_state.items():
            with contextlib.suppress(Exception):  # it is for a commit or a sync to refuse it
                found[name] = differences.fingerprint(value)
        return found

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any], records.Sources]:
        entries, own, sources = super()._describe()
        return entries | self._saved_state, own, sources

    def _adopt(self, commit: Commit) -> None:
        saved = commit.entries
        self._take_values({name: saved[name] for name in self._saved_state if name in saved})
        super()._adopt(commit)

    def __getattr__(self, name: str) -> Any:
        """Tells type checkers that there are attributes which they cannot see."""
        raise AttributeError(f"this {type(self).__name__} has no attribute {name!r}")
