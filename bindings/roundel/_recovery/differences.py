"""Finds where a rank's state differs from rank 0's, so that a file need hold no more than that."""

import copy
import hashlib
import io
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import cloudpickle

from roundel import _core
from roundel._objects import allgather_object, broadcast_object
from roundel._recovery.archive import Found
from roundel._recovery.together import on_all_ranks

# The keys that lead to a place within an entry, and what this rank has there.
Change = tuple[tuple[Any, ...], Any]

_DEPTH = 4  # enough to reach one tensor in the state of a handler's optimizer
_SCALARS = frozenset({bool, int, float, str, type(None)})


def describe(
    entries: Mapping[str, Any], may_differ: Callable[[str, tuple[Any, ...]], bool], name: str
) -> dict[str, Any]:
    """Return what this rank must store besides rank 0's entries. It is collective.

    `changes` turns rank 0's entries into this rank's. `differing` maps each entry that differs on
    any rank to whether that prevents resuming with another number of ranks. It does, unless
    `may_differ(entry, keys)` holds for every difference.
    """
    if _core.placement().size == 1:
        return {"changes": {}, "differing": {}}
    prints = on_all_ranks(
        lambda: {key: _tree_of(one, _DEPTH) for key, one in entries.items()}, name
    )
    firsts = broadcast_object(prints, 0, name)
    found = {key: list(_changes(one, prints[key], firsts.get(key))) for key, one in entries.items()}
    changes = {key: ones for key, ones in found.items() if ones}
    own = {key: not all(may_differ(key, at) for at, _ in ones) for key, ones in changes.items()}
    differing: dict[str, bool] = {}
    for ties in allgather_object(own, name):
        differing |= {key: does or differing.get(key, False) for key, does in ties.items()}
    return {"changes": changes, "differing": differing}


def resolve(
    firsts: dict[str, Any], block: Mapping[str, Any], from_rank_0: Collection[str], found: Found
) -> dict[str, Any]:
    """Return this rank's entries, given rank 0's (`firsts`) and what `describe()` returned.

    Entries in `from_rank_0` keep rank 0's values. If any other entry differed between the ranks and
    the number of ranks has changed, it raises ValueError.
    """
    size, changes = _core.placement().size, block.get("changes", {})
    ties = sorted(key for key, does in block.get("differing", {}).items() if does)
    if size != found.size and (names := [key for key in ties if key not in from_rank_0]):
        raise ValueError(
            f"{found.path} was saved by {found.size} ranks that did not all have the same "
            f"{' or '.join(map(repr, names))}, so a job of {size} cannot resume from it. Resume "
            f"with {found.size} ranks, or pass from_rank_0={ties} to give every rank the values "
            "of rank 0"
        )
    kept = (key for key in changes if key not in from_rank_0)
    return firsts | {key: _applied(firsts.get(key), changes[key]) for key in kept}


def checked_names(from_rank_0: Iterable[str], entries: Collection[str]) -> frozenset[str]:
    names = frozenset([from_rank_0] if isinstance(from_rank_0, str) else from_rank_0)
    if unknown := names.difference(entries):
        raise ValueError(
            f"from_rank_0 has {min(unknown)!r}, which is not among the names that are saved: "
            f"{sorted(entries)}"
        )
    return names


def _applied(first: Any, changes: Iterable[Change]) -> Any:
    """Apply changes, copying each dict on their paths, since two entries may share one."""

    def with_change(holder: Any, path: tuple[Any, ...], value: Any) -> Any:
        if not path:
            return value
        result = copy.copy(holder)
        result[path[0]] = with_change(holder[path[0]], path[1:], value)
        return result

    for path, value in changes:
        first = with_change(first, path, value)
    return first


def fingerprint(value: object) -> str:
    """Text that is the same for equal values, in whichever process they are."""
    if type(value) in _SCALARS - {str}:
        return repr(value)
    pickled = io.BytesIO()
    _CanonicalPickler(pickled).dump(value)
    return hashlib.sha256(pickled.getbuffer()).hexdigest()[:16]


def _tree_of(value: Any, depth: int) -> Any:
    """The value's fingerprint, or for a dict the same tree of keys with fingerprints as leaves."""
    if depth and isinstance(value, dict) and set(map(type, value)) <= {str, int}:
        return {key: _tree_of(item, depth - 1) for key, item in value.items()}
    return fingerprint(value)


def _changes(value: Any, own: Any, first: Any, path: tuple[Any, ...] = ()) -> Iterator[Change]:
    if own == first:
        return
    if isinstance(own, dict) and isinstance(first, dict) and own.keys() == first.keys():
        for key in own:
            yield from _changes(value[key], own[key], first[key], (*path, key))
    else:
        yield path, value


class _CanonicalPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what a pickle says of its process: addresses, hash order and shared strings."""

    def persistent_id(self, value: Any) -> object:
        if type(value) is str:
            return value.encode(errors="surrogatepass")
        if isinstance(value, set | frozenset):
            return sorted(map(fingerprint, value))
        if isinstance(value, type | types.FunctionType):
            return value.__qualname__.encode()
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            saved = io.BytesIO()
            local = value.to_local() if hasattr(value, "to_local") else value  # a DTensor's shard
            torch.save(local.detach().to("cpu", copy=True), saved)
            return hashlib.sha256(saved.getbuffer()).digest()
        return None
