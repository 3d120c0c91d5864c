"""State and ObjectState: what an elastic job saves, and resumes from."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from roundel import _basics, _core
from roundel._objects import broadcast_object
from roundel._recovery import randomness
from roundel._recovery.commits import Commit, Commits


class HostsUpdatedInterrupt(RuntimeError):  # noqa: N818 - Horovod's name
    """Raised by `commit()` or `check_host_updates()` when the hosts of an elastic job change."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class State:
    """The base of elastic states. A subclass defines `save`, `restore` and `sync`.

    A restart brings back the attributes that `save()` assigns to.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = _basics.rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._has_notice = False
        self._is_moving = False  # the launcher has other hosts for the job
        self._has_just_written = False
        self._commit_count = 0
        self._commits: Commits | None = None  # of the `@run` function that last got this state
        self._commits_by_function: dict[Hashable, Commits | None] = {}
        self._assigned_by_save: set[str] = set()

    def commit(self) -> None:
        """Save, write to the state folder if `run` has found one, and `check_host_updates()`."""
        self._save_and_write()
        self._has_just_written = True  # no argument, since a subclass may override the check
        try:
            self.check_host_updates()
        finally:
            self._has_just_written = False

    def check_host_updates(self) -> None:
        """Every rank calls it. If the hosts have changed, the job saves and moves to them."""
        news = self._has_notice, self._commits is not None and _core.have_hosts_changed()
        self._has_notice = False
        has_notice, self._is_moving = broadcast_object(news, 0, "check_host_updates")
        # Save here, since by the time the interrupt is caught it has ended the loader's pass.
        if self._is_moving and not self._has_just_written:
            self._save_and_write()
        if has_notice or self._is_moving:
            raise HostsUpdatedInterrupt(skip_sync=False)

    def on_hosts_updated(self, timestamp: object, update_res: object) -> None:
        """Make the next `check_host_updates()` raise, if this is rank 0."""
        self._has_notice = True

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Add functions to call when the job has resumed, perhaps with another number of ranks."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Call `reset()`, and then the callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def save(self) -> None:
        """Keep a copy in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Give every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapt to another number of ranks."""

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
            self._commits.write(self._describe_shared, self._describe_own())

    def _resume_in(self, function: Hashable) -> Commit | None:
        """At a function's first call, restore the shared part of its last commit."""
        is_first_call = function not in self._commits_by_function
        if is_first_call:
            self._commits_by_function[function] = Commits.open()
        self._commits = self._commits_by_function[function]
        commit = self._commits.read() if self._commits and is_first_call else None
        if commit is not None:
            self._adopt_shared(commit.shared)
            self.restore()
        return commit

    def _describe_shared(self) -> dict[str, Any]:
        if not self._assigned_by_save and not isinstance(self, ObjectState):
            warnings.warn(
                f"{type(self).__name__}.save() has assigned to no attribute, so a restart would "
                "bring nothing back. Assign its copies, as in self._saved = ...",
                RuntimeWarning,
                stacklevel=1,
            )
        return {"attributes": {name: vars(self)[name] for name in self._assigned_by_save}}

    def _adopt_shared(self, shared: dict[str, Any]) -> None:
        vars(self).update(shared["attributes"])
        self._assigned_by_save |= shared["attributes"].keys()

    def _describe_own(self) -> dict[str, Any]:
        return {"random": randomness.global_state()}

    def _adopt_own(self, own: dict[str, Any], saved_size: int) -> None:
        state = randomness.for_this_rank(own["random"], saved_size, randomness.global_state)
        randomness.set_global_state(state)


class ObjectState(State):
    """Its keyword arguments become attributes, and are the state. They must be picklable."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = _basics.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = kwargs
        vars(self).update(kwargs)

    def save(self) -> None:
        """Keep the attributes as they are now. They are not copied."""
        self._saved_state.update({name: getattr(self, name) for name in self._saved_state})

    def restore(self) -> None:
        """Go back to the last save."""
        vars(self).update(self._saved_state)

    def sync(self) -> None:
        """Give every rank what rank 0 has last saved."""
        if self._saved_state:
            self._saved_state = self._bcast_object(self._saved_state)
            vars(self).update(self._saved_state)

    def _describe_shared(self) -> dict[str, Any]:
        return {**super()._describe_shared(), "values": self._saved_state}

    def _adopt_shared(self, shared: dict[str, Any]) -> None:
        super()._adopt_shared(shared)
        self._saved_state.update(shared.get("values", {}))

    def __getattr__(self, name: str) -> Any:
        """Tells type checkers that there are attributes which they cannot see."""
        raise AttributeError(f"this {type(self).__name__} has no attribute {name!r}")
