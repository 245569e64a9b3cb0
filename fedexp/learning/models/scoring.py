"""Loss and accuracy as sums, so that batches and clients of any size pool exactly."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from keras import ops

from fedexp.backends.keras_private_api import get_mask, set_mask
from fedexp.core.model_support import get_model_support
from fedexp.core.types.values import Tensor
from fedexp.learning.models.losses import DEFAULT_REDUCTION
from fedexp.learning.models.task import Task

# `examples` counts rows. `labels` is what Keras divides the loss by: rows, or unmasked tokens.
# A sum is divided by `labels` too, unless it has its own count, such as `loss_count`.
Totals = dict[str, Tensor]
_COUNT_NAMES = ("examples", "labels", "loss_count", "accuracy_count")
_MIN_PROBABILITY = 1e-37


@dataclass(frozen=True)
class Scoring:
    """Computes the `Totals` of a batch.

    Attributes:
        task: The model's task.
        reduction: The reduction of the model's loss.
        weight_rank: The rank of the batch's `weight`: 0 if absent, 1 for rows, more for tokens.
    """

    task: Task = field(default_factory=Task)
    reduction: str | None = DEFAULT_REDUCTION
    weight_rank: int = 0

    @property
    def is_summed(self) -> bool:
        return self.reduction in ("sum", "none", None)

    @property
    def has_token_weights(self) -> bool:
        return self.weight_rank > 1

    @property
    def separates_regularization(self) -> bool:
        """Whether the data loss and the regularizers need different factors in the totals."""
        return self.is_summed or self.has_token_weights

    @property
    def masks_tokens(self) -> bool:
        """Whether the output's mask or the batch's weights may exclude tokens from metrics."""
        return self.task.has_output_mask or self.has_token_weights

    @property
    def skips_labels(self) -> bool:
        """Whether `compute_score_mask` may be 0 for a row that is not padding."""
        has_ignore_class = self.task.ignore_class is not None
        return self.masks_tokens or has_ignore_class or self._ignores_negative_labels

    @property
    def zeros(self) -> Totals:
        """The totals of no rows."""
        names = ["examples", "labels", "loss", *["accuracy"] * self.task.is_classification]
        return dict.fromkeys([*names, *self._get_extra_count_names()], np.float64(0))

    def align_for_loss(self, labels: Any, prediction: Any) -> tuple[Any, Any]:
        """Returns `labels` and `prediction` in the shapes that the loss expects."""
        task = self.task
        if task.expands_labels:
            indices = self.get_classes(labels, prediction)[0]
            axis = task.class_axis % len(prediction.shape)
            return ops.one_hot(indices, task.output_count, axis, "float32"), prediction
        if not task.reshapes_labels:
            return labels, prediction
        output = self._move_class_axis(prediction)
        if output is not prediction and task.has_output_mask:
            set_mask(output, get_mask(prediction))
        has_same_rank = len(labels.shape) == len(output.shape)
        return labels if has_same_rank else ops.expand_dims(labels, -1), output

    def compute_totals(
        self,
        loss: Tensor,
        regularization: Any,
        batch: Mapping[str, Any],
        prediction: Any,
        row_mask: Tensor,
    ) -> Totals:
        """Returns the totals of `batch`.

        Args:
            loss: The batch's loss, which includes `regularization`.
            regularization: The regularizers' total. It is read only if `separates_regularization`.
            batch: The labels `y`, and the `weight` if there is one.
            prediction: The model's output.
            row_mask: True for each row that is not padding.
        """
        loss_mask = self._compute_loss_mask(batch, prediction, row_mask)
        score_mask = self._to_score_mask(loss_mask, batch)
        divisor = ops.sum(
            _multiply_aligned(loss_mask, batch["weight"]) if self._is_weighted_mean else loss_mask
        )
        totals = {"examples": ops.sum(ops.cast(row_mask, "float64")), "labels": divisor}
        totals |= {name: ops.sum(score_mask) for name in self._get_extra_count_names()}
        loss_factor = 1 if self.is_summed else divisor
        totals["loss"] = ops.cast(loss, "float64") * loss_factor
        if self.separates_regularization:
            correction = totals.get("loss_count", divisor) - loss_factor
            totals["loss"] += ops.cast(regularization, "float64") * correction
        if self.task.is_classification:
            is_correct = ops.cast(ops.equal(*self.get_classes(batch["y"], prediction)), "float64")
            if self.task.kind == "multilabel":
                is_correct = ops.mean(is_correct, axis=-1)
            totals["accuracy"] = ops.sum(score_mask * is_correct)
        return totals

    def compute_score_mask(
        self, batch: Mapping[str, Any], prediction: Any, row_mask: Tensor
    ) -> Tensor:
        """Returns 1.0 for each row or token that metrics cover, and 0.0 for the others."""
        return self._to_score_mask(self._compute_loss_mask(batch, prediction, row_mask), batch)

    def get_classes(self, labels: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the true and predicted class of each row or token, or multilabel output."""
        task, output = self.task, self._move_class_axis(prediction)
        if task.label_encoding == "indicators":
            predicted = output > (0.5 if task.output_kind == "probabilities" else 0)
            predicted = predicted if task.kind == "multilabel" else ops.squeeze(predicted, -1)
            labels = ops.cast(labels, "float32") > 0.5
        else:
            support = get_model_support()
            predicted = support.compute_argmax(output, -1)
            if task.label_encoding == "one_hot":
                labels = support.compute_argmax(ops.cast(labels, "float32"), task.class_axis)
        if len(labels.shape) != len(predicted.shape):
            labels = ops.reshape(labels, ops.shape(predicted))
        return ops.cast(labels, "int64"), ops.cast(predicted, "int64")

    def compute_logits(self, prediction: Tensor) -> Tensor:
        """Returns a row for each row or token, with a logit for each class or multilabel output."""
        task = self.task
        output = ops.cast(self._move_class_axis(prediction), "float32")
        logits = output = ops.reshape(output, [-1, task.output_count])
        if task.output_kind == "probabilities":
            logits = _compute_clipped_log(output)
            if task.label_encoding == "indicators":
                logits -= _compute_clipped_log(1 - output)
        if task.output_count == 1:
            return ops.concatenate([ops.zeros_like(logits), logits], axis=1)
        return logits

    @property
    def _is_weighted_mean(self) -> bool:
        return self.reduction == "mean_with_sample_weight" and self.weight_rank > 0

    @property
    def _ignores_negative_labels(self) -> bool:
        return self.task.label_encoding == "indices" and self.task.stock_loss_name is None

    def _get_extra_count_names(self) -> list[str]:
        task, is_weighted_mean = self.task, self._is_weighted_mean
        needs_accuracy_count = self.has_token_weights or is_weighted_mean or task.averages_ignored
        return [
            *["loss_count"] * (self.has_token_weights and not is_weighted_mean),
            *["accuracy_count"] * (needs_accuracy_count and task.is_classification),
        ]

    def _compute_loss_mask(
        self, batch: Mapping[str, Any], prediction: Any, row_mask: Tensor
    ) -> Tensor:
        """Returns 1.0 for each row or token that Keras counts in the loss's mean."""
        loss_mask, output_mask = ops.cast(row_mask, "float64"), get_mask(prediction)
        if self.task.is_classification:
            labels = self.get_classes(batch["y"], prediction)[0]
            tokens = labels[..., 0] if self.task.kind == "multilabel" else labels
            loss_mask = _multiply_aligned(ops.ones_like(tokens, "float64"), row_mask)
            if not self.task.averages_ignored:
                loss_mask = self._mask_ignored_labels(loss_mask, batch["y"])
        elif self.has_token_weights or output_mask is not None:
            tokens = batch["weight"] if self.has_token_weights else output_mask
            loss_mask = _multiply_aligned(ops.ones_like(tokens, "float64"), row_mask)
        return loss_mask if output_mask is None else _multiply_aligned(loss_mask, output_mask)

    def _to_score_mask(self, loss_mask: Tensor, batch: Mapping[str, Any]) -> Tensor:
        mask = loss_mask
        if self.task.averages_ignored:
            mask = self._mask_ignored_labels(mask, batch["y"])
        return _multiply_aligned(mask, batch["weight"] > 0) if self.has_token_weights else mask

    def _mask_ignored_labels(self, mask: Tensor, labels: Tensor) -> Tensor:
        if (ignore_class := self.task.ignore_class) is not None:
            mask = _multiply_aligned(mask, ops.not_equal(ops.cast(labels, "int64"), ignore_class))
        if self._ignores_negative_labels:
            mask = _multiply_aligned(mask, ops.cast(labels, "int64") >= 0)
        return mask

    def _move_class_axis(self, prediction: Tensor) -> Tensor:
        """Returns `prediction` with the class axis last."""
        if self.task.adds_output_axis:
            return ops.expand_dims(prediction, -1)
        if self.task.class_axis == -1:
            return prediction
        return ops.moveaxis(prediction, self.task.class_axis, -1)


def add_totals(left: Totals, right: Totals) -> Totals:
    return {name: left[name] + right[name] for name in left}


def compute_means(totals: Mapping[str, Tensor]) -> Totals:
    """Divides each sum in `totals` by its count. The mean of no rows is NaN."""
    return {
        name: total / totals.get(f"{name}_count", totals["labels"])
        for name, total in totals.items()
        if name not in _COUNT_NAMES
    }


def _multiply_aligned(values: Tensor, factors: Tensor) -> Tensor:
    """Multiplies with the leading axes aligned. Extra axes of `factors` must have size 1."""
    factors, rank, factor_rank = ops.cast(factors, "float64"), len(values.shape), len(factors.shape)
    if factor_rank > rank:
        return values * ops.squeeze(factors, tuple(range(rank, factor_rank)))
    return values * ops.expand_dims(factors, tuple(range(factor_rank, rank)))


def _compute_clipped_log(probabilities: Tensor) -> Tensor:
    return ops.log(ops.maximum(probabilities, _MIN_PROBABILITY))
