"""Hooks the capture and replay of torch.cuda.CUDAGraph, which torch.compile uses too.

A replay runs no Python code and no autograd hook. So the ranks negotiate before each replay, and
afterwards each optimizer's reducer is told which backward passes and steps the graph has run.
"""

import functools
import weakref
from typing import Any, NamedTuple

import torch

from roundel import _core, _session
from roundel._basics import Sum
from roundel._compat.torch import increment_versions
from roundel.torch._training.reducer import Progress
from roundel.torch._training.replica import Replica

_STEPPED = Progress(passes=0, is_pending=False, are_totals=False)


class _Effects(NamedTuple):
    """What each replay of a graph does that Roundel must know of."""

    collectives: _core.CapturedGraph
    # The state, at the end of the graph, of each optimizer whose gradients it computes.
    progress: dict[Replica, Progress]
    steps: list[Replica]
    reductions: int


class _Before(NamedTuple):
    """The counts at the start of a capture."""

    passes: dict[Replica, int]
    reductions: int


# These last as long as the program's graphs. One from before shutdown() must raise if replayed.
_before: weakref.WeakKeyDictionary[Any, _Before] = weakref.WeakKeyDictionary()
_effects: weakref.WeakKeyDictionary[Any, _Effects] = weakref.WeakKeyDictionary()


def follow(graph_class: Any = torch.cuda.CUDAGraph) -> None:
    """Wrap the class's capture and replay. Graphs that do not involve Roundel are unaffected."""
    begin, end, launch = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        _effects.pop(graph, None)
        if _core.is_initialized():
            _before[graph] = _Before(_ended_passes(), _session.current.reductions)
            _session.current.captured_steps = []

    @functools.wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
        try:
            effects = _effects_of_capture(_before.pop(graph, None))
        finally:
            end(graph, *args, **kwargs)
        if effects is not None:
            _effects[graph] = effects

    @functools.wraps(launch)
    def replay(graph: Any) -> None:
        effects = _effects.get(graph)
        if effects is None:
            launch(graph)
            return
        _check_sums(effects)
        effects.collectives.before_replay()
        launch(graph)
        effects.collectives.after_replay()
        _catch_up(effects)

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
    graph_class.replay = replay


def _ended_passes() -> dict[Replica, int]:
    return {one: one.reducer.ended_passes for one in Replica.all() if one.reducer is not None}


def _effects_of_capture(before: _Before | None) -> _Effects | None:
    steps, _session.current.captured_steps = _session.current.captured_steps, None
    if before is None or steps is None:
        return None
    progress = {
        replica: Progress(*replica.reducer.progress())
        for replica, passes in _ended_passes().items()
        if replica.reducer is not None
        and (replica in steps or passes != before.passes.get(replica, 0))
    }
    reductions = _session.current.reductions - before.reductions
    effects = _Effects(_core.CapturedGraph(), progress, steps, reductions)
    return effects if effects.collectives.has_collectives() or progress else None


def _check_sums(effects: _Effects) -> None:
    for replica, progress in effects.progress.items():
        if progress.is_pending and replica.parameters.options.op == Sum:
            raise RuntimeError(
                "this CUDA graph computes gradients for op=Sum but does not include "
                "optimizer.step(), so a replay could sum gradients that are already reduced a "
                "second time. Capture step() too, or use op=Average"
            )


def _catch_up(effects: _Effects) -> None:
    _session.current.reductions += effects.reductions
    for replica, progress in effects.progress.items():
        if replica.reducer is None or not replica.parameters.is_alive():
            continue
        # The replay has written the gradients, which their versions would not show.
        increment_versions([one.grad for one in replica.parameters.all if one.grad is not None])
        if progress == _STEPPED and replica in effects.steps:
            replica.reducer.accept_totals()
            replica.reducer.end_step()
        else:
            replica.reducer.resume(progress)
    for replica in effects.steps:
        if replica.parameters.is_alive():
            replica.after_step()
