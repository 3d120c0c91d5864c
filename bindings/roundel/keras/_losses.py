"""Makes a training step's loss the mean over the batches of all ranks.

The optimizer averages the ranks' gradients. That is the gradient of the whole batch's mean only if
each rank's mean has as many terms, which padding, class weights and short batches all upset. So the
ranks exchange their counts, and each weights its gradient by its share.
"""

from typing import Any

import keras
from keras import ops

from roundel._compat.keras import ADDED_LOSS, mask_of, masked_weights, wrap_compiled_losses
from roundel._compiled import Call
from roundel.keras import _step
from roundel.keras._backends import BACKEND

_MEANS = "sum_over_batch_size", "mean", "mean_with_sample_weight"


def distribute(model: Any) -> None:
    """Weight the model's compiled and added losses. Outside a shared step they stay as they are."""

    def added_loss(loss: Any) -> Any:
        return _weighted_by_rows(getattr(type(model), ADDED_LOSS)(model, loss))

    wrap_compiled_losses(model, lambda loss: loss if isinstance(loss, _Mean) else _Mean(loss))
    vars(model)[ADDED_LOSS] = added_loss


class _Mean:
    """Stands in for the Loss of one output."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss

    @BACKEND.as_written
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        step, loss = _step.current.get(), self.loss
        if step is None or loss.reduction not in _MEANS:
            return loss(y_true, y_pred, sample_weight)
        stock, mask, results = loss.call, mask_of(y_pred), []

        def call(*arguments: Any, **options: Any) -> Any:
            results.append(stock(*arguments, **options))
            return results[-1]

        with _step.replacing(loss, "call", call):
            mean = ops.sum(loss(y_true, y_pred, sample_weight))
        rows = (*ops.shape(keras.tree.flatten(y_pred)[0]), 1)[0]
        # A loss that takes its own mean shows no count, and Keras logs it as a mean over rows.
        has_terms = type(loss).__call__ is keras.Loss.__call__ and ops.ndim(results[-1]) > 0
        count = _divisor(loss.reduction, results[-1], mask, sample_weight) if has_terms else rows
        return _mean_of_all(step, mean, count, rows)


def _divisor(reduction: str, terms: Any, mask: Any, sample_weight: Any) -> Any:
    """What Keras divides the weighted sum of the terms by."""
    if (own_mask := mask_of(terms)) is not None:  # as from ignore_class
        mask = own_mask if mask is None else ops.logical_and(mask, own_mask)
    if reduction != "mean_with_sample_weight":
        sample_weight = None
    weights = masked_weights(
        None if sample_weight is None else ops.cast(sample_weight, "float32"),
        None if mask is None else ops.cast(mask, "float32"),
        "float32",
    )
    return ops.size(terms) if weights is None else ops.sum(weights)


def _mean_of_all(step: _step.Step, mean: Any, count: Any, rows: Any) -> Any:
    """The mean over all ranks, with a gradient whose average over the ranks is that mean's."""
    dtype = keras.backend.standardize_dtype(mean.dtype)
    wide = "float64" if dtype == "float64" else "float32"
    mean, count, rows = (ops.cast(ops.convert_to_tensor(one), wide) for one in (mean, count, rows))
    call = Call.of("allreduce", f"{step.name}.loss", step.process_set)
    (sums,) = BACKEND.TENSORS.allreduce(
        [ops.stop_gradient(ops.stack([mean * count, count, rows]))], call
    )
    step.weight_of_rows = ops.divide_no_nan(rows * call.group_size, sums[2])
    weight = ops.divide_no_nan(count * call.group_size, sums[1])
    return ops.cast(_with_gradient_of(mean * weight, ops.divide_no_nan(sums[0], sums[1])), dtype)


@BACKEND.as_written
def _weighted_by_rows(term: Any) -> Any:
    """Weight the gradient of a term that is a mean over rows, or the same on every rank."""
    step = _step.current.get()
    if step is None or step.weight_of_rows is None:
        return term
    return _with_gradient_of(term * ops.cast(step.weight_of_rows, term.dtype), term)


def _with_gradient_of(source: Any, value: Any) -> Any:
    finite = ops.where(ops.isfinite(source), source, ops.zeros_like(source))  # inf - inf is NaN
    return ops.stop_gradient(value) + (source - ops.stop_gradient(finite))
