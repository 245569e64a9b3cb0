"""Evaluation metrics beyond loss and accuracy. Each keeps sums or rows, which pool exactly."""

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from fedexp.backends.keras_private_api import get_mask, set_mask
from fedexp.core.errors import UsageError
from fedexp.core.model_support import get_model_support
from fedexp.core.types.values import Leaves, Tensor
from fedexp.learning.models.keras_adapter import Model, create_full_row_mask
from fedexp.learning.models.padding import sum_unpadded

CLASSIFICATION_METRICS = ("accuracy", "auc", "f1", "precision", "recall")
REGRESSION_METRICS = ("mae", "rmse", "r2")
_MAX_LOG_ODDS = 1e30

LabelScale = tuple[float, float]  # the mean and the standard deviation by which labels were scaled
# The result of `ModelSupport.select_rows`: tensors, and a mask if they still have unscored rows.
ScoredRows = tuple[Leaves, Tensor | None]


class Metric(NamedTuple):
    """A metric whose state pools exactly over batches and clients.

    Attributes:
        zeros: The state of no rows.
        compute_sums: Returns the state of one batch, from the batch and its prediction.
        compute_results: Returns the metric's values by name, from a state.
        collects_rows: Whether states are concatenated instead of added.
        takes_mask: Whether `compute_sums` takes a row mask as its third argument.
    """

    zeros: Any
    compute_sums: Callable[..., Any]
    compute_results: Callable[[Any], dict[str, Tensor]]
    collects_rows: bool = False
    takes_mask: bool = False

    def compute_unpadded_sums(self, batch: Any, prediction: Any, row_mask: Tensor | None) -> Any:
        """Returns the state of the rows of `batch` for which `row_mask` is true, or of all rows."""
        if row_mask is None:
            return self.compute_sums(batch, prediction)
        if self.takes_mask:
            return self.compute_sums(batch, prediction, row_mask)

        # States add up, so this is exact even for a Keras metric that ignores `sample_weight`.
        def compute_row_sums(row: Any) -> Any:
            row_batch, outputs, masks = row
            for index, mask in masks.items():
                set_mask(outputs[index], mask)
            return self.compute_sums(row_batch, tree.pack_sequence_as(prediction, outputs))

        outputs = tree.flatten(prediction)
        masks = {i: mask for i, mask in enumerate(map(get_mask, outputs)) if mask is not None}
        rows = tree.map_structure(lambda x: x[:, None], (batch, outputs, masks))
        row_sums = ops.vectorized_map(compute_row_sums, rows)
        return tree.map_structure(lambda sums: sum_unpadded(sums, row_mask, [0]), row_sums)

    def merge_sums(self, left: Any, right: Any) -> Any:
        combine = (lambda *pair: ops.concatenate(pair)) if self.collects_rows else operator.add
        return tree.map_structure(combine, left, right)


def build_task_metrics(
    model: Model, names: Sequence[str], sample: Any, scale: LabelScale
) -> list[Metric]:
    """Builds the metrics of `CLASSIFICATION_METRICS` and `REGRESSION_METRICS` in `names`.

    `sample` is a batch. Regression errors are reported in the labels' units before `scale`.
    """
    task = model.task
    for name in names:
        required_kind = "regression" if name in REGRESSION_METRICS else "classification"
        if required_kind != ("classification" if task.is_classification else task.kind):
            raise UsageError(
                f"evaluation.metrics has {name}, which needs one output and a {required_kind} "
                f"loss, but the task of {model.keras.name} is '{task.kind}'."
            )
    metrics = [_build_auc(model)] if "auc" in names else []
    if confusion_names := [name for name in names if name in ("f1", "precision", "recall")]:
        metrics.append(_build_confusion_metrics(model, confusion_names))
    if task.kind == "regression":
        metrics.append(_build_error_metrics(model, names, sample, scale[1]))
    return metrics


def select_scored_rows(
    model: Model, batch: Any, prediction: Tensor, tensors: Sequence[Tensor]
) -> ScoredRows:
    """Selects the scored rows of `tensors`, which have one for each row or token of `batch`."""
    mask = model.scoring.compute_score_mask(batch, prediction, create_full_row_mask(batch))
    return get_model_support().select_rows(tensors, ops.reshape(mask > 0, [-1]))


def select_scored_classes(model: Model, batch: Any, prediction: Tensor) -> ScoredRows:
    """Selects the true class, the predicted class and the logits of each scored row or token.

    For a multilabel task, each of the three has a column for each label.
    """
    scoring = model.scoring
    shape = [-1, model.task.output_count] if model.task.kind == "multilabel" else [-1]
    classes = [ops.reshape(x, shape) for x in scoring.get_classes(batch["y"], prediction)]
    tensors = *classes, scoring.compute_logits(prediction)
    return select_scored_rows(model, batch, prediction, tensors)


def select_scored_values(model: Model, batch: Any, prediction: Tensor) -> ScoredRows:
    """Selects a regression's scored labels and predictions, as two matrices."""
    masks_tokens = model.scoring.masks_tokens
    column_count = model.task.output_count if masks_tokens else prod(prediction.shape[1:])
    matrices = [ops.reshape(x, [-1, column_count]) for x in (batch["y"], prediction)]
    if masks_tokens:
        return select_scored_rows(model, batch, prediction, matrices)
    return matrices, None


def _compute_masked_mean(values: Tensor, is_defined: Tensor) -> Tensor:
    (values,), mask = get_model_support().select_rows([values], is_defined)
    return (
        ops.mean(values) if mask is None else ops.sum(values) / ops.sum(ops.cast(mask, "float64"))
    )


def _compute_log_odds(logits: Tensor) -> Tensor:
    """Returns each class's log-odds against the rest, without cancellation for the top class."""
    top_classes = get_model_support().compute_argmax(logits, 1)
    is_top = ops.one_hot(top_classes, logits.shape[1], dtype="bool")
    rest_logits = ops.logsumexp(ops.where(is_top, -np.inf, logits), axis=1, keepdims=True)
    log_probabilities = ops.log_softmax(logits)
    log_odds = log_probabilities - ops.log1p(-ops.exp(log_probabilities))
    return ops.where(is_top, logits - rest_logits, log_odds)


def _build_auc(model: Model) -> Metric:
    """Builds the one-vs-rest AUC, averaged over classes, from the ranks of the log-odds.

    An unscored row is stored as a negative with infinite log-odds, which no positive outranks.
    """
    class_count = model.task.class_count

    def collect_rows(batch: Any, prediction: Tensor) -> tuple[Tensor, Tensor]:
        (labels, _, logits), mask = select_scored_classes(model, batch, prediction)
        logits = ops.cast(logits, "float64")  # so that rounding errors break no tie in float32
        if model.task.kind == "multilabel":
            is_positive, log_odds = labels > 0, logits
        else:
            is_positive = ops.one_hot(labels, class_count, dtype="bool")
            log_odds = _compute_log_odds(logits)
        log_odds = ops.cast(ops.clip(log_odds, -_MAX_LOG_ODDS, _MAX_LOG_ODDS), "float32")
        if mask is None:
            return is_positive, log_odds
        return is_positive & mask[:, None], ops.where(mask[:, None], log_odds, np.inf)

    def compute_results(rows: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        is_positive, log_odds = map(ops.transpose, rows)
        negatives = ops.sort(ops.where(is_positive, np.inf, log_odds))
        # Twice the negatives that score lower, plus those that tie.
        search = get_model_support().search_sorted_rows
        ranks = search(negatives, log_odds, "left") + search(negatives, log_odds, "right")
        positives = ops.cast(is_positive, "float64")
        ordered_pair_counts = ops.sum(positives * ops.cast(ranks, "float64"), axis=1) / 2
        negative_counts = ops.sum(ops.cast(negatives < np.inf, "float64"), axis=1)
        pair_counts = ops.sum(positives, axis=1) * negative_counts
        auc = _compute_masked_mean(ordered_pair_counts / pair_counts, pair_counts > 0)
        return {"auc": ops.where(ops.any(ops.isnan(log_odds)), np.nan, auc)}

    no_rows = np.zeros((0, class_count), bool), np.zeros((0, class_count), np.float32)
    return Metric(no_rows, collect_rows, compute_results, collects_rows=True)


def _build_confusion_metrics(model: Model, names: Sequence[str]) -> Metric:
    """Matches scikit-learn with zero_division=0, and average="binary" or else "macro"."""
    kind, class_count = model.task.kind, model.task.class_count

    def compute_sums(batch: Any, prediction: Tensor) -> Tensor:
        (labels, predicted, _), mask = select_scored_classes(model, batch, prediction)
        if kind == "multilabel":  # an unscored row is all zeros
            indicators = ops.stack([labels * predicted, labels, predicted])
            return ops.sum(ops.cast(indicators, "float64"), axis=1)
        weights = ops.ones_like(labels, "float64") if mask is None else ops.cast(mask, "float64")
        correct_weights = weights * ops.cast(ops.equal(labels, predicted), "float64")
        segments = (correct_weights, labels), (weights, labels), (weights, predicted)
        return ops.stack([ops.segment_sum(*segment, class_count) for segment in segments])

    def compute_results(counts: Tensor) -> dict[str, Tensor]:
        correct_counts, label_counts, predicted_counts = ops.unstack(counts)
        divisors = {
            "f1": (label_counts + predicted_counts) / 2,
            "precision": predicted_counts,
            "recall": label_counts,
        }
        if kind == "multiclass":
            is_averaged = label_counts + predicted_counts > 0
        else:
            is_averaged = ops.arange(class_count) >= (1 if kind == "binary" else 0)
        class_scores = {name: ops.divide_no_nan(correct_counts, divisors[name]) for name in names}
        return {name: _compute_masked_mean(x, is_averaged) for name, x in class_scores.items()}

    return Metric(np.zeros((3, class_count)), compute_sums, compute_results)


def _build_error_metrics(
    model: Model, names: Sequence[str], sample: Any, label_deviation: float
) -> Metric:
    column_count = model.task.output_count if model.scoring.masks_tokens else sample["y"][0].size

    def compute_sums(batch: Any, prediction: Tensor) -> Tensor:
        matrices, mask = select_scored_values(model, batch, prediction)
        labels, predicted = (ops.cast(x, "float64") for x in matrices)
        counts, errors = ops.ones_like(labels), predicted - labels
        if mask is not None:  # the other terms of an unscored row are zero already
            counts *= ops.cast(mask, "float64")[:, None]
        return ops.sum(ops.stack([counts, labels, labels**2, abs(errors), errors**2]), axis=1)

    def compute_results(sums: Tensor) -> dict[str, Tensor]:
        _, mean, mean_square, absolute_error, squared_error = ops.unstack(sums / sums[0])
        variance = mean_square - mean**2
        has_variance = variance > 1e-12 * mean_square
        results = {
            "mae": label_deviation * ops.mean(absolute_error),
            "rmse": label_deviation * ops.sqrt(ops.mean(squared_error)),
            "r2": _compute_masked_mean(1 - squared_error / variance, has_variance),
        }
        return {name: results[name] for name in names}

    return Metric(np.zeros((5, column_count)), compute_sums, compute_results)
