"""The private names of Keras, from 3.11 on."""

from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

import keras

T = TypeVar("T")

# Models

# The method by which a Model decides what jit_compile="auto" means.
RESOLVE_AUTO_JIT = "_resolve_auto_jit_compile"
# The method that makes the final logs, after the last batch of an epoch or of evaluate().
FINAL_LOGS = "_get_metrics_result_or_logs"
# The option that fit() passes to evaluate() when it validates.
IS_VALIDATION = "_use_cached_eval_dataset"
# The attribute in which BackupAndRestore leaves the epoch to resume at. It is None otherwise.
RESTORED_EPOCH = "_initial_epoch"
# The method through which compute_loss() passes each term of a regulariser or of add_loss().
ADDED_LOSS = "_aggregate_additional_loss"

# The variable in which a model counts the samples behind its logged loss.
sample_count_of: Callable[[Any], Any] = attrgetter("_loss_tracker.count")


def metric_values_of(model: Any) -> list[Any]:
    """The values of `model.metrics_variables`, which JAX keeps outside them during an epoch."""
    if getattr(model, "_jax_state_synced", True) or not getattr(model, "_jax_state", None):
        return [variable.value for variable in model.metrics_variables]
    return list(model._jax_state["metrics_variables"])


# Saving

# The module whose model_metadata(model, ...) makes the "model_config" of an .h5 file, and whose
# model_from_config(model_config, ...) reads it.
h5_configs: Any = keras.src.legacy.saving.saving_utils

# Losses

# tensor -> its mask, or None
mask_of: Callable[[Any], Any] = keras.src.backend.common.masking.get_keras_mask


def masked_weights(sample_weight: Any, mask: Any, dtype: str) -> Any:
    """The product of the two, of which either may be None. It is None if both are."""
    weights = None if sample_weight is None else sample_weight * 1  # 3.11 works in place
    return keras.src.losses.loss.apply_mask(weights, mask, dtype, "sum")


def output_loss_names(model: Any) -> set[str]:
    """The keys under which a model with several outputs logs the loss of each."""
    return {metric.name for metric in getattr(model._compile_loss, "metrics", ())}


def wrap_compiled_losses(model: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace the Loss of each output by `wrap(loss)`, as soon as the model has built them."""
    compiled = model._compile_loss

    def wrap_all() -> None:
        entries = compiled._flat_losses
        entries[:] = [compiled.Loss(path, wrap(loss), *rest) for path, loss, *rest in entries]

    def build(y_true: Any, y_pred: Any) -> None:
        type(compiled).build(compiled, y_true, y_pred)
        wrap_all()

    if compiled is not None and compiled.built:
        wrap_all()
    elif compiled is not None:
        compiled.build = build


# Optimizers

variables_of: Callable[[Any], list[Any]] = attrgetter("_trainable_variables")
# The count of calls of apply(). With accumulation, the public `iterations` counts updates.
passes_of: Callable[[Any], Any] = attrgetter("_iterations")


def accumulators_of(optimizer: Any, variables: list[Any]) -> list[Any]:
    """The variables in which the optimizer sums the gradients of `variables` between updates."""
    sums, index_of = optimizer._accumulated_gradients, optimizer._get_variable_index
    return [sums[index_of(variable)] for variable in variables]


def velocities_of(optimizer: Any) -> Sequence[Any]:
    """The momentum buffers, which SGD has under a public name and RMSprop under a private one."""
    return getattr(optimizer, "momentums", getattr(optimizer, "_momentums", ()))


# Layers

# The method that gives BatchNormalization its mean and variance.
MOMENTS = "_moments"

# layer -> itself and all the layers within it
layers_in: Callable[[Any], list[Any]] = methodcaller("_flatten_layers")
# layer -> the weights that it made itself as non-trainable, and so none that was only frozen
state_of: Callable[[Any], list[Any]] = attrgetter("_non_trainable_variables")
reduction_axes_of: Callable[[Any], list[int]] = attrgetter("_reduction_axes")
# (layer, inputs, mask) -> the mean and the variance of this rank's batch
local_moments: Callable[[Any, Any, Any], tuple[Any, Any]] = keras.layers.BatchNormalization._moments


def overrides_moments(cls: type[T]) -> type[T]:
    """Makes BatchNormalization take its mean and variance from the subclass's `moments()`."""
    cls._moments = vars(cls)["moments"]  # type: ignore[attr-defined]
    return cls


def is_finding_shapes() -> bool:
    """Whether Keras is calling layers on symbolic tensors, only to learn their output shapes."""
    return bool(keras.src.backend.common.symbolic_scope.in_symbolic_scope())


def is_in_layer() -> bool:
    """Whether this thread is inside the call of a layer."""
    state = keras.src.backend.common.global_state
    return state.get_global_attribute("current_call_ctx") is not None
