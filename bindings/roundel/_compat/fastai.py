"""The private names of fastai, from 2.8 on."""

from typing import Any

# The file in which LRFinder saves the weights that it goes back to, within its temporary folder.
LR_FINDER_FILE = "_tmp"


def training_metrics(recorder: Any) -> Any:
    """The metrics that a Recorder computes in training, without the smoothed loss."""
    return recorder._train_mets[1:]


def validation_metrics(recorder: Any) -> Any:
    return recorder._valid_mets


def set_device(loaders: Any, device: object) -> None:
    """Sets `DataLoaders.device`, whose setter would fail on a loader that has no `to()`."""
    vars(loaders)["_device"] = device
