"""Short digests by which ranks compare their data without sending it."""

import hashlib
import itertools
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

_PROBES = 16  # of a list's items, or an array's rows
_DEPTH = 6
_MOST_OBJECTS = 5000  # since a data set may refer to anything


class Fingerprint:
    """Equal data gives equal digests. It reads a few items of each container, and calls nothing."""

    def __init__(self, value: object) -> None:
        self.lengths: set[int] = set()  # of the containers that it has looked into
        self._hash = hashlib.blake2b(digest_size=16)
        self._seen: dict[int, object] = {}
        self._add(value, _DEPTH)

    @property
    def digest(self) -> bytes:
        return self._hash.digest()

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, str | bytes | numbers.Number | range | None):
            self._hash.update(repr(value).encode(errors="replace"))
        elif isinstance(value, os.PathLike):  # hosts may keep their copies in different places
            self._add(os.path.basename(value), depth)
        elif depth and id(value) not in self._seen and len(self._seen) < _MOST_OBJECTS:
            self._seen[id(value)] = value
            for part in self._parts_of(value):
                self._add(part, depth - 1)

    def _parts_of(self, value: Any) -> Sequence[object]:
        if isinstance(value, np.ndarray) or _is_dense_tensor(value):
            rows = self._probe(value) if value.ndim else value
            flat = rows.reshape(-1)
            self._add(repr(value.shape), 0)
            return flat[:: len(flat) // _PROBES**2 | 1].tolist()  # type: ignore[no-any-return]
        if isinstance(value, list | tuple):
            return [len(value), *self._probe(value)]
        if isinstance(value, dict):
            return [len(value), *itertools.chain(*itertools.islice(value.items(), _PROBES**2))]
        module = type(value).__module__.partition(".")[0]
        if module == "pandas" and hasattr(value, "iloc"):
            self.lengths.add(len(value))
            return [value.iloc[:: len(value) // _PROBES or 1].reset_index().to_numpy()]
        if module == "PIL" and hasattr(value, "tobytes"):
            return [np.asarray(value)]
        attributes = getattr(value, "__dict__", None)
        is_data = isinstance(attributes, Mapping) and not isinstance(value, type)
        return self._parts_of(dict(attributes or {})) if is_data and module != "builtins" else []

    def _probe(self, container: Any) -> Any:
        self.lengths.add(len(container))
        return container[:: len(container) // _PROBES or 1]


def _is_dense_tensor(value: object) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and not (value.is_nested or value.is_meta)
    return is_tensor and value.layout is torch.strided  # type: ignore[attr-defined]


def digest_of_indices(indices: Any) -> bytes:
    """Of all of them."""
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    return hashlib.blake2b(" ".join(map(str, listed)).encode(errors="replace")).digest()
