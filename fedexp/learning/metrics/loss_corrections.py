"""Corrects `eval/loss` where the mean of the batches' losses is not the loss on the pooled rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops, tree

from fedexp.backends.keras_private_api import get_function_arguments, get_mask, list_output_losses
from fedexp.core.types.values import Tensor
from fedexp.learning.metrics.task_metrics import Metric
from fedexp.learning.models.keras_adapter import Model, create_full_row_mask
from fedexp.learning.models.losses import (
    DEFAULT_REDUCTION,
    get_single_loss,
    overrides_compute_loss,
)
from fedexp.learning.models.padding import exclude_padding, sum_unpadded
from fedexp.learning.models.task_inference import OVERLAP_LOSSES

LOSS_CORRECTION = "loss_correction"  # a result that is added to the loss, and not logged


def build_loss_corrections(model: Model, sample: Mapping[str, Any]) -> list[Metric]:
    """Returns a metric with the result `LOSS_CORRECTION`, if the loss of `model` needs one."""
    if overrides_compute_loss(model.keras):
        return []
    if model.task.stock_loss_name in (loss.__name__ for loss in OVERLAP_LOSSES):
        return _build_overlap_correction(model, sample)
    if tree.is_nested(sample["y"]) and not model.scoring.has_token_weights:
        return _build_multi_output_correction(model, sample)
    return []


def _build_multi_output_correction(model: Model, sample: Mapping[str, Any]) -> list[Metric]:
    """The total loss is pooled by rows, but each output's is a mean over its unmasked tokens."""
    prediction, output_losses = model.keras(sample["x"]), list_output_losses(model.keras)
    outputs = [output for _, output in _select_outputs(model, sample["y"], prediction)]
    losses = [output_loss.loss for output_loss in output_losses]
    if model.scoring.is_summed or not any(map(_needs_correction, losses, outputs)):
        return []

    def compute_sums(batch: Any, prediction: Any, row_mask: Tensor | None = None) -> Tensor:
        rows = ops.cast(create_full_row_mask(batch), "float64")
        row_count, sums = sum_unpadded(rows, row_mask), []
        pairs = _select_outputs(model, batch["y"], prediction)
        for (_, loss, loss_weight), (labels, output) in zip(output_losses, pairs, strict=True):
            with exclude_padding(row_mask):
                batch_loss = ops.cast(loss(labels, output, batch.get("weight")), "float64")
            batch_loss *= 1 if loss_weight is None else loss_weight
            counts = _compute_term_counts(loss, labels, output, batch.get("weight"), rows)
            term_count = sum_unpadded(counts, row_mask)
            total = batch_loss if loss.reduction == "sum" else batch_loss * term_count
            sums.append(ops.stack([total, term_count, batch_loss * row_count, row_count]))
        return ops.stack(sums)

    def compute_results(sums: Tensor) -> dict[str, Tensor]:
        totals, term_counts, row_weighted_totals, row_counts = ops.unstack(sums, axis=1)
        corrections = ops.divide_no_nan(totals, term_counts) - row_weighted_totals / row_counts
        return {LOSS_CORRECTION: ops.sum(corrections)}

    return [
        Metric(np.zeros((len(output_losses), 4)), compute_sums, compute_results, takes_mask=True)
    ]


def _needs_correction(loss: Any, output: Tensor) -> bool:
    is_masked = _get_ignore_class(loss) is not None or get_mask(output) is not None
    return is_masked or loss.reduction not in (DEFAULT_REDUCTION, "mean")


def _select_outputs(model: Model, labels: Any, prediction: Any) -> list[tuple[Any, Any]]:
    """Returns each loss's labels and output, or nothing unless each is one top-level tensor."""
    names, pairs = getattr(model.keras, "output_names", ()), []
    for output_loss in list_output_losses(model.keras):
        try:
            (key,) = output_loss.path
            is_named_by_index = isinstance(labels, Mapping) and isinstance(key, int) and names
            pairs.append((labels[names[key] if is_named_by_index else key], prediction[key]))
        except (ValueError, LookupError, TypeError):
            return []
    return [] if any(tree.is_nested(x) for pair in pairs for x in pair) else pairs


def _compute_term_counts(
    loss: Any, labels: Tensor, output: Tensor, weight: Tensor | None, rows: Tensor
) -> Tensor:
    """Returns the summands of what Keras divides `loss` by, up to a constant factor.

    `rows` has a 1 for each row.
    """
    mask = get_mask(output)
    if (ignore_class := _get_ignore_class(loss)) is not None:
        is_labelled = ops.not_equal(ops.cast(labels, "int64"), ignore_class)
        mask = is_labelled if mask is None else mask & ops.reshape(is_labelled, ops.shape(mask))
    if loss.reduction == "mean_with_sample_weight" and weight is not None:
        weight = ops.cast(weight, "float64")
        return weight if mask is None else weight * ops.cast(mask, "float64")
    return rows if mask is None else ops.cast(mask, "float64")


def _get_ignore_class(loss: Any) -> int | None:
    return get_function_arguments(loss).get("ignore_class")


def _build_overlap_correction(model: Model, sample: Mapping[str, Any]) -> list[Metric]:
    """Without `axis`, Dice and Tversky are ratios over a batch, so the ratio's terms are pooled."""
    loss = get_single_loss(model.keras, sample["y"], model.keras(sample["x"], training=False))
    settings, scoring = get_function_arguments(loss), model.scoring
    if settings.get("axis") is not None or scoring.weight_rank or model.task.has_output_mask:
        return []
    alpha, beta = settings.get("alpha", 0.5), settings.get("beta", 0.5)

    def compute_sums(batch: Any, prediction: Tensor) -> Tensor:
        pair = scoring.align_for_loss(batch["y"], prediction)
        labels, predicted = (ops.reshape(ops.cast(x, "float64"), [-1]) for x in pair)
        count = ops.sum(scoring.compute_score_mask(batch, prediction, create_full_row_mask(batch)))
        batch_loss = ops.cast(loss(*pair), "float64") * (1 if scoring.is_summed else count)
        errors = alpha * (1 - labels) * predicted + beta * labels * (1 - predicted)
        return ops.stack([ops.sum(labels * predicted), ops.sum(errors), batch_loss, count])

    def compute_results(sums: Tensor) -> dict[str, Tensor]:
        overlap, errors, batch_losses, count = ops.unstack(sums)
        pooled_loss = 1 - ops.divide_no_nan(overlap, overlap + errors)
        return {LOSS_CORRECTION: pooled_loss - batch_losses / count}

    return [Metric(np.zeros(4), compute_sums, compute_results)]
