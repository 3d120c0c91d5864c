"""Short digests by which ranks compare their data without sending it."""

import contextlib
import hashlib
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

_PROBES = 16  # of a list's items, or an array's rows
_DEPTH = 6
_MOST_OBJECTS = 5000  # since a data set may refer to anything


class Fingerprint:
    """Equal data gives equal digests. It reads a few items of each container, and never raises."""

    def __init__(self, value: object) -> None:
        # Each with the lengths of the containers that it is in.
        self._leaves: list[tuple[object, tuple[int, ...]]] = []
        self._seen: dict[int, object] = {}
        self._add(value, (), _DEPTH)

    def of_all(self) -> bytes:
        return digest_of(leaf for leaf, _ in self._leaves)

    def values(self) -> list[object]:
        """The numbers and texts that it has read, in order."""
        return [_without_folder(leaf) for leaf, _ in self._leaves]

    def of_rows(self, count: int) -> bytes | None:
        """Digest the values inside containers of length `count`, or return None if there are none.

        Paths count by their last component only, since hosts may keep the data in different
        folders.
        """
        rows = [leaf for leaf, lengths in self._leaves if count in lengths]
        return digest_of(map(_without_folder, rows)) if rows else None

    def _add(self, value: Any, lengths: tuple[int, ...], depth: int) -> None:
        if isinstance(value, str | bytes | numbers.Number | os.PathLike | None):
            self._leaves.append((value, lengths))
        elif depth and id(value) not in self._seen and len(self._seen) < _MOST_OBJECTS:
            self._seen[id(value)] = value
            with contextlib.suppress(Exception):  # such as from an image whose file is closed
                if _has_rows(value):
                    lengths = *lengths, len(value)
                for part in _parts_of(value):
                    self._add(part, lengths, depth - 1)


def digest_of(values: Iterable[object]) -> bytes:
    return hashlib.blake2b(" ".join(map(str, values)).encode(errors="replace")).digest()[:16]


def _parts_of(value: Any) -> Sequence[object]:
    if isinstance(value, np.ndarray) or _is_dense_tensor(value):
        return [*value.shape, *_some_elements(value)]
    if isinstance(value, list | tuple | range):
        return [len(value), *_probe(value)]
    if isinstance(value, dict):
        return [len(value), *itertools.chain(*itertools.islice(value.items(), _PROBES**2))]
    if _is_from("pandas", value, "iloc"):
        rows = value.iloc[:: len(value) // _PROBES or 1]
        return [rows.index.to_numpy(), rows.to_numpy()]
    if _is_from("PIL", value, "tobytes"):
        return [np.asarray(value)]
    is_data = not isinstance(value, type) and type(value).__module__ != "builtins"
    return _parts_of(dict(getattr(value, "__dict__", {}))) if is_data else []


def _some_elements(array: Any) -> list[object]:
    """Sample an array's elements by index, since flattening a slice would copy all of it."""
    count = math.prod(array.shape)
    if not array.ndim or not count:
        return [array.item()] if count else []
    places = np.arange(0, count, count // _PROBES**2 | 1)
    elements: list[object] = array[np.unravel_index(places, tuple(array.shape))].tolist()
    return elements


def _has_rows(value: Any) -> bool:
    if isinstance(value, np.ndarray) or _is_dense_tensor(value):
        return bool(value.ndim)
    return isinstance(value, list | tuple | range) or _is_from("pandas", value, "iloc")


def _probe(container: Any) -> Any:
    return container[:: len(container) // _PROBES or 1]


def _is_from(package: str, value: object, attribute: str) -> bool:
    return type(value).__module__.partition(".")[0] == package and hasattr(value, attribute)


def _is_dense_tensor(value: object) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and not (value.is_nested or value.is_meta)
    return is_tensor and value.layout is torch.strided  # type: ignore[attr-defined]


def _without_folder(leaf: object) -> object:
    return os.path.basename(leaf) if isinstance(leaf, str | os.PathLike) else leaf
