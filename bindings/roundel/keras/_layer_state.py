"""Makes equal the weights that layers change by themselves, from each rank's own batches."""

from collections.abc import Iterator
from typing import Any

import keras

from roundel._compat.keras import layers_in, state_of
from roundel.keras import _weights
from roundel.keras._peers import Peers


def equalise(peers: Peers, samples: float) -> None:
    """Average batch normalisation's statistics by `samples`. The rest follow the first rank."""
    statistics: list[Any] = []
    others: list[Any] = []
    for layer in _layers_that_train(peers.model):
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        (statistics if is_norm else others).extend(state_of(layer))
    local, name, process_set = peers.local_keys(), "layer state", peers.process_set
    _weights.average(_weights.all_but(local, statistics), samples, name, process_set)
    if others := _weights.all_but(local, others):
        by_rank = peers.gather(samples, name)
        first = min(rank for rank, count in by_rank.items() if count)
        _weights.copy_from(first, others, name, process_set)


def _layers_that_train(model: Any) -> Iterator[Any]:
    # A quantised layer makes its kernel as non-trainable, and never changes it.
    return (layer for layer in layers_in(model) if layer.trainable and not layer.quantization_mode)
