"""Chooses the one rank that runs each stock callback that writes."""

import os
from typing import Any

import keras

from roundel import _core
from roundel.keras._peers import Peers
from roundel.keras.callbacks import BroadcastGlobalVariablesCallback

# For each class, the attribute that says where it writes.
_DESTINATIONS = {
    "BackupAndRestore": "backup_dir",
    "CSVLogger": "filename",
    "ModelCheckpoint": "filepath",
    "OrbaxCheckpoint": "directory",
    "RemoteMonitor": "root",
    "TensorBoard": "log_dir",
}
_SAVE_WEIGHTS = "BackupAndRestore", "ModelCheckpoint", "OrbaxCheckpoint"

Destination = tuple[str, str]  # the name of the stock class, and the path


def destination_of(callback: Any) -> Destination | None:
    for kind, attribute in _DESTINATIONS.items():
        is_kind = isinstance(callback, getattr(keras.callbacks, kind, ()))
        if is_kind and (path := getattr(callback, attribute, None)):
            return kind, str(path) if "://" in str(path) else os.path.abspath(path)
    return None


def kept_on_this_rank(peers: Peers, callbacks: list[Any]) -> list[Any]:
    """Return the callbacks without those whose destination another rank writes to."""
    destinations = [*map(destination_of, callbacks)]
    # What BackupAndRestore restores must not be overwritten by a broadcast from another rank.
    roots = [c.root_rank for c in callbacks if isinstance(c, BroadcastGlobalVariablesCallback)]
    by_rank = peers.gather(destinations, "fit.writers")
    writers: dict[Destination, int] = {}
    for rank in sorted(by_rank, key=lambda rank: (rank not in roots, rank)):
        for destination in filter(None, by_rank[rank]):
            if writers.setdefault(destination, rank) != rank:
                _check_shared(peers, *destination)
    rank = _core.placement().rank
    pairs = zip(callbacks, destinations, strict=True)
    return [callback for callback, where in pairs if where is None or writers[where] == rank]


def _check_shared(peers: Peers, kind: str, path: str) -> None:
    if kind in _SAVE_WEIGHTS and any(one.reduction.local_keys() for one in peers.replicas):
        raise ValueError(
            f"{kind} has the path {path} on several ranks. Each rank has local variables of its "
            "own, and only one rank's would be saved. Put hvd.rank() in the path"
        )
