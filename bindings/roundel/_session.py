"""The Python state that lasts from init() to shutdown().

Three kinds of state last longer, and each says so where it is defined: that of the process, such
as exit hooks and patches; weak tables that describe the program's own objects, which it may keep
across shutdown(); and counters whose values must never repeat, such as that of the handles.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from roundel import _core
from roundel._naming import Names

Part = TypeVar("Part")


class Batch(NamedTuple):
    """The position in the data of the batch that a prepared loader has last yielded."""

    loader: Any  # this rank's share of the loader, which has a name and a number
    epoch: int
    number: int


@dataclass(eq=False)
class Session:
    """What one init() has set up, and the calls since have added."""

    names: Names = field(default_factory=Names)
    is_started: bool = False
    comm: Any = field(default_factory=list)  # init()'s communicator, or its list of world ranks
    # The ProcessSet objects by id, except the global one. A program may have several for one set.
    process_sets: dict[int, list[Any]] = field(default_factory=dict)
    # By handle: an operation and its result, or a list of operations and the function that makes
    # their result. A pair for each would set off full garbage collections with many in flight.
    works: dict[int, _core.Work | list[_core.Work]] = field(default_factory=dict)
    results: dict[int, Any] = field(default_factory=dict)
    warnings_given: set[str] = field(default_factory=set)  # those that are given only once
    on_shutdown: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    is_taken_over: bool = False  # whether it was started for a script that asked for Gloo or NCCL
    has_had_default_group: bool = False  # of torch.distributed, made by the program
    calls_of_prepare: int = 0
    newest_models: list[Any] = field(default_factory=list)  # weak, from the last prepare()
    reductions: int = 0  # of all distributed optimizers
    has_buffers: bool = False  # whether a prepared model has any
    batch: Batch | None = None  # during a loop over a prepared loader
    carries_state: bool = False  # whether the newest model has been trained with split="contiguous"
    # While a CUDA graph is captured: the Replica of each step that the graph takes.
    captured_steps: list[Any] | None = None
    parts: dict[type, Any] = field(default_factory=dict)

    def part(self, kind: type[Part]) -> Part:
        """The session's one object of a class that needs a framework. It is made at first use."""
        if kind not in self.parts:
            self.parts[kind] = kind()
        part: Part = self.parts[kind]
        return part


# Until init(), it is the session that init() will start. Always read it as `_session.current`.
current = Session()


def end() -> None:
    """Drop the current session. Call it once the runtime has shut down."""
    global current
    ended = current
    if not ended.is_started:
        return
    current = Session(Names(ended.names.session + 1))
    for objects in ended.process_sets.values():
        for process_set in objects:
            process_set.process_set_id = None
    ended.on_shutdown.close()
