"""Converts a batch and its prediction to the arguments that a Keras metric expects."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from fedexp.backends import keras_private_api
from fedexp.backends.keras_private_api import CompiledMetric, get_mask, set_mask
from fedexp.core.types.values import Tensor
from fedexp.learning.metrics.task_metrics import (
    LabelScale,
    select_scored_classes,
    select_scored_rows,
    select_scored_values,
)
from fedexp.learning.models.keras_adapter import Model
from fedexp.learning.models.task import Task

IDENTITY_SCALE = 0.0, 1.0


class MetricArguments(NamedTuple):
    """The `values` to pass to `update_state`, and a `mask` if they still have unscored rows."""

    values: tuple[Any, ...]
    mask: Tensor | None = None


def build_configured_arguments(
    model: Model, metric: Any, type_name: str, scale: LabelScale, batch: Any, prediction: Any
) -> MetricArguments:
    """Returns the arguments for a `metric` from evaluation.metrics.

    `type_name` is the name of its class or function in snake case, which tells what it expects.
    """
    task = model.task
    if task.kind == "other":
        return MetricArguments((batch["y"], prediction))
    if task.kind == "regression":
        matrices, mask = select_scored_values(model, batch, prediction)
        matrices = [ops.reshape(x, [-1, task.output_count]) for x in matrices]
        return MetricArguments(_restore_label_units(matrices, scale, metric), mask)
    (labels, predicted, logits), mask = select_scored_classes(model, batch, prediction)
    soft_labels = None
    if task.label_encoding == "one_hot" and task.class_axis == -1:
        label_rows = ops.reshape(batch["y"], [-1, task.output_count])
        (soft_labels,), _ = select_scored_rows(model, batch, prediction, [label_rows])
    values = _build_class_arguments(task, metric, type_name, labels, predicted, logits, soft_labels)
    return MetricArguments(values, mask if model.scoring.skips_labels else None)


def build_compiled_arguments(
    model: Model, compiled: CompiledMetric, scale: LabelScale, batch: Any, prediction: Any
) -> MetricArguments:
    """Returns the arguments that Keras would pass to a metric that `model` was compiled with."""
    pair = [
        keras_private_api.flatten_outputs(model.keras, outputs)[compiled.output_index]
        for outputs in model.scoring.align_for_loss(batch["y"], prediction)
    ]
    if len(pair[1].shape) == 1:
        pair = [ops.reshape(x, [-1, 1]) for x in pair]
    weight, mask = batch.get("weight") if compiled.is_weighted else None, get_mask(pair[1])
    if weight is not None and mask is not None and len(weight.shape) < len(mask.shape):
        weight = ops.reshape(weight, [-1] + [1] * (len(mask.shape) - 1))
    return MetricArguments((*_restore_label_units(pair, scale, compiled.metric), weight))


def _build_class_arguments(
    task: Task,
    metric: Any,
    type_name: str,
    labels: Tensor,
    predicted: Tensor,
    logits: Tensor,
    soft_labels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the labels and scores with rank 2, or Keras would treat the batch as one row."""
    takes_logits = "hinge" in type_name or keras_private_api.expects_logits(metric)
    is_f_score = isinstance(metric, keras.metrics.FBetaScore)
    # Without a threshold, an F-score treats the highest column of a row as its only positive.
    takes_classes = type_name == "accuracy" or (is_f_score and metric.threshold is None)
    if task.kind == "multilabel":
        scores = logits if takes_logits else ops.sigmoid(logits)
        return _to_floats(labels, predicted if takes_classes else scores)
    scores = logits if takes_logits else ops.softmax(logits)
    if isinstance(metric, keras.metrics.IoU) and not isinstance(metric, keras.metrics.BinaryIoU):
        labels = labels if metric.sparse_y_true else _to_one_hot(labels, task)
        return labels, predicted if metric.sparse_y_pred else scores
    if "sparse" in type_name or type_name == "accuracy":
        return _to_floats(labels[:, None], predicted[:, None] if takes_classes else scores)
    takes_all_classes = re.search("categorical|kl_?divergence", type_name)
    if task.kind == "binary" and not (takes_all_classes or (is_f_score and metric.average)):
        positive = logits[:, 1] - logits[:, 0] if takes_logits else scores[:, 1]
        return _to_floats(labels[:, None], (predicted if takes_classes else positive)[:, None])
    if soft_labels is not None and not is_f_score:
        return _to_floats(soft_labels, scores)
    return _to_one_hot(labels, task), scores


def _to_one_hot(labels: Tensor, task: Task) -> Tensor:
    return ops.one_hot(labels, task.class_count, dtype="float32")


def _to_floats(labels: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    return ops.cast(labels, "float32"), ops.cast(scores, "float32")


def _restore_label_units(pair: Sequence[Any], scale: LabelScale, metric: Any) -> tuple[Any, ...]:
    """Undoes `scale` on a `pair` of labels and predictions."""
    # R2Score does not depend on the units, and its float32 sums cancel if the mean is large.
    if scale == IDENTITY_SCALE or isinstance(metric, keras.metrics.R2Score):
        return tuple(pair)
    mean, deviation = scale
    labels, prediction = (ops.cast(x, "float32") * deviation + mean for x in pair)
    set_mask(prediction, get_mask(pair[1]))
    return labels, prediction
