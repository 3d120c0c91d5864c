"""Notes in a saved model how it was distributed, where Keras itself does not look.

So the file opens without Roundel, `load_model` can bring back the options, and a model that was
loaded in another way cannot train on with unreduced gradients.
"""

import json
from collections.abc import Callable
from typing import Any

import keras

from roundel import _core
from roundel._compat.keras import layers_in
from roundel._process_sets import global_process_set
from roundel.keras._peers import replicas_in
from roundel.keras._replica import replica_of
from roundel.keras._sync_batch_norm import SyncBatchNormalization

Method = Callable[..., Any]

_KEY = "distributed"  # in the file
# Attributes of what has been loaded: the model, and its optimizer.
_LAYERS, _OPTIONS = "_roundel_synchronized_layers", "_roundel_saved_options"


def _note_for(model: Any) -> str:
    layers = [one.name for one in layers_in(model) if isinstance(one, SyncBatchNormalization)]
    return json.dumps({"synchronized": layers, "options": _options_of(model)})


def _options_of(model: Any) -> dict[str, Any] | None:
    """Arguments of DistributedOptimizer, or None if they include any that a file cannot hold."""
    replica = replica_of(getattr(model, "optimizer", None))
    if replica is None or replica.reduction.local_keys():
        return None
    options = replica.reduction.options
    if options.process_set.ranks != global_process_set.ranks:
        return None
    return {
        "op": int(options.op),
        "gradient_predivide_factor": float(options.predivide),
        "sparse_as_dense": bool(options.sparse_as_dense),
        "backward_passes_per_step": replica.weight_of_a_pass,
    }


def _read_note(model: Any, config: Any) -> None:
    if isinstance(config, dict) and _KEY in config:
        note = json.loads(config[_KEY])
        vars(model)[_LAYERS] = frozenset(note["synchronized"])
        if getattr(model, "optimizer", None) is not None:
            vars(model.optimizer)[_OPTIONS] = note["options"]


def saved_options(optimizer: Any) -> dict[str, Any] | None:
    """The options that a loaded optimizer had, or None if only its program knows them."""
    return getattr(optimizer, _OPTIONS, {})


def restore_layers(model: Any) -> None:
    """Bring back each SyncBatchNormalization that has been loaded as the stock layer."""
    if names := vars(model).pop(_LAYERS, None):
        for layer in layers_in(model):
            if type(layer) is keras.layers.BatchNormalization and layer.name in names:
                layer.__class__ = SyncBatchNormalization


def before_training(model: Any) -> None:
    """Complete a loaded model that has been distributed again, and refuse one that has not."""
    has_peers = _core.is_initialized() and _core.placement().size > 1
    if replicas_in(model):
        restore_layers(model)
    elif has_peers and hasattr(getattr(model, "optimizer", None), _OPTIONS):
        raise ValueError(
            "this model was saved with a distributed optimizer, but was loaded with an ordinary "
            "one, so the ranks' weights would drift apart. Load it with hvd.load_model(). If the "
            "optimizer had a process set or local variables, also call "
            "hvd.DistributedOptimizer(model.optimizer) with those. To train the model on one "
            "rank alone, compile it with a new optimizer"
        )


# Each of these goes around a function of Keras: two for .keras files and pickle, and two for .h5.


def get_compile_config(stock: Method, model: Any) -> Any:
    config = stock(model)
    if config and isinstance(config.get("optimizer"), dict) and replicas_in(model):
        config["optimizer"][_KEY] = _note_for(model)
    return config


def compile_from_config(stock: Method, model: Any, config: Any) -> None:
    stock(model, config)
    _read_note(model, config.get("optimizer"))


def model_metadata(stock: Method, model: Any, *arguments: Any, **options: Any) -> Any:
    metadata = stock(model, *arguments, **options)
    if replicas_in(model):
        metadata["model_config"][_KEY] = _note_for(model)
    return metadata


def model_from_config(stock: Method, config: Any, *arguments: Any, **options: Any) -> Any:
    model = stock(config, *arguments, **options)
    _read_note(model, config)
    return model
