"""Finds out whether every rank has come to evaluate(), which one rank may also call alone.

A rank waits until the others come, or until each has ended or is waiting in another collective. An
operation cannot be withdrawn, so a rank that goes on alone leaves its answer behind. Each answer
therefore says whether the rank's previous one was from the same call. If all say so, the ranks were
all there when the previous round ended.
"""

import weakref

from roundel import _core, _session
from roundel._objects import blocks_of
from roundel._process_sets import ProcessSet, id_of, members_of
from roundel.keras._backends import BACKEND

# The round that this rank has left open in each process set, for as long as the session lasts.
_open: weakref.WeakKeyDictionary[_session.Session, dict[tuple[int, ...], _core.Work]]
_open = weakref.WeakKeyDictionary()


def _rounds_and_key(
    process_set: ProcessSet,
) -> tuple[dict[tuple[int, ...], _core.Work], tuple[int, ...]]:
    return _open.setdefault(_session.current, {}), tuple(members_of(process_set))


def is_open(process_set: ProcessSet) -> bool:
    """Whether this rank has an unfinished round, which `are_all_here()` on all ranks ends."""
    rounds, key = _rounds_and_key(process_set)
    return key in rounds


@BACKEND.in_order
def are_all_here(process_set: ProcessSet) -> bool:
    """Return True once all ranks have called this, or False if the others are not coming."""
    rounds, key = _rounds_and_key(process_set)
    has_answered = False
    while True:
        is_new = key not in rounds
        try:
            if is_new:
                rounds[key] = _core.allgather(bytes([has_answered]), "evaluate", id_of(process_set))
            if not rounds[key].wait_or_defer(_core.Defer.AS_LAST_RESORT):
                return False
        except _core.CollectiveError:  # a rank has ended
            rounds.pop(key, None)
            if is_new:
                return False
            continue
        answers = b"".join(blocks_of(rounds.pop(key)))
        if is_new and all(answers):
            return True
        has_answered = is_new
