"""Infers the `Task` of a custom loss, by evaluating it on constant labels and outputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from fedexp.backends import keras_private_api
from fedexp.core.backend import get_backend
from fedexp.core.model_support import get_model_support
from fedexp.core.types.values import Tensor
from fedexp.learning.models.inference_graph import InferenceGraph
from fedexp.learning.models.losses import overrides_compute_loss
from fedexp.learning.models.model_loading import are_probabilities
from fedexp.learning.models.task import Task

Shape = tuple[int, ...]

_LARGE_LOGIT = 12.0
_PADDING_LABELS = (0, -1, -100)


class LossProbe:
    """Probes the loss of `model`. `prediction` is its output for `sample`, a batch of two rows."""

    def __init__(self, model: Any, sample: Mapping[str, Any], prediction: Tensor) -> None:
        self._model, self._inputs, self._labels = model, sample["x"], sample["y"]
        self._prediction, self._shape = prediction, tuple(prediction.shape)
        self._has_several_outputs = self._shape[1:][-1:] > (1,)

    def infer_task(self, class_count: int | None) -> Task:
        """Returns the task, without the fields that follow from the output's shape."""
        graph, label_shape = InferenceGraph(self._model, self._inputs), self._labels.shape[1:]
        is_sigmoid = graph.output_activation == "sigmoid"
        is_softmax = self._has_several_outputs and has_softmax(graph, self._prediction)
        if are_shapes_compatible(self._shape[1:], label_shape):
            if is_softmax:
                return Task("multiclass", "probabilities", "one_hot")
            task = self._infer_sigmoid_task(class_count) if is_sigmoid else self._infer_logit_task()
            return replace(
                task,
                reshapes_labels=self._broadcasts_labels(),
                is_shift_invariant=task.kind == "regression" and self._is_shift_invariant(),
            )
        if self._has_several_outputs and are_shapes_compatible(self._shape[1:-1], label_shape):
            if is_softmax or (is_sigmoid and class_count):
                return self._add_ignore_class(Task("multiclass", "probabilities", "indices"))
            if self._rewards_class_score(class_count):
                return self._add_ignore_class(Task("multiclass", "logits", "indices"))
        return Task(is_shift_invariant=self._is_shift_invariant())

    def _infer_sigmoid_task(self, class_count: int | None) -> Task:
        """A cross-entropy grows logarithmically as the probability of the label approaches 0."""
        max_loss, middle_loss, min_loss = (self._compute_loss(1, p) for p in (1e-4, 1e-2, 1))
        is_logarithmic = max_loss - middle_loss > 0.2 * (middle_loss - min_loss) > 0
        if class_count == 2 or is_logarithmic:
            return Task("binary", "probabilities", "indicators")
        return Task("regression")

    def _infer_logit_task(self) -> Task:
        """Outputs in the shape of the labels are logits if the loss rewards a large margin."""
        is_last_output = np.arange(self._shape[-1]) == self._shape[-1] - 1
        labels = is_last_output if self._has_several_outputs else np.array(1)
        if not self._rewards_margin(labels):
            return Task("regression")
        # A softmax is invariant to adding a constant to all logits.
        shifted_loss, uniform_loss = (self._compute_loss(labels, logit) for logit in (3, 0))
        if labels.size > 1 and np.isclose(shifted_loss, uniform_loss):
            return Task("multiclass", "logits", "one_hot")
        # A one-sided regression loss rewards a large output in one direction only.
        if self._rewards_margin(1 - labels):
            return Task("binary", "logits", "indicators")
        return Task("regression")

    def _rewards_margin(self, indicators: Any) -> bool:
        logits = _LARGE_LOGIT * (2.0 * indicators - 1)
        return self._compute_loss(indicators, logits) < self._compute_loss(indicators, 0)

    def _rewards_class_score(self, class_count: int | None) -> bool:
        # Class 1, because a loss often masks class 0 as padding.
        scores = 4 * _LARGE_LOGIT * (np.arange(self._shape[-1]) == 1)
        confident_loss, uniform_loss = self._compute_loss(1, scores), self._compute_loss(1, 0)
        if confident_loss < uniform_loss or confident_loss > uniform_loss:
            return confident_loss < uniform_loss
        # An override of compute_loss may call the model again, and ignore the probe's output.
        return overrides_compute_loss(self._model) and 0 < (class_count or 0) <= self._shape[-1]

    def _add_ignore_class(self, task: Task) -> Task:
        """A label is ignored if the loss does not depend on the outputs of a row that has it."""
        uniform = np.full(self._shape, 1 / self._shape[-1])
        skewed, unpadded_loss = uniform.copy(), self._compute_loss(1, uniform)
        skewed[0] = (1 + 4 * (np.arange(self._shape[-1]) == 0)) / (self._shape[-1] + 4)

        def compute_losses(first_label: int) -> list[float]:
            labels = np.ones(self._labels.shape)
            labels[0] = first_label
            return [self._compute_loss(labels, outputs) for outputs in (uniform, skewed)]

        if len(set(compute_losses(1))) > 1:
            for label in _PADDING_LABELS:
                padded_loss, skewed_loss = compute_losses(label)
                if padded_loss == skewed_loss:
                    averages_ignored = not np.isclose(padded_loss, unpadded_loss)
                    return replace(task, ignore_class=label, averages_ignored=averages_ignored)
        return replace(task, averages_ignored=True)

    def _is_shift_invariant(self) -> bool:
        pairs = (2, 2), (2, 4), (7, 9), (-9, -7)
        exact_loss, *offset_losses = (self._compute_loss(*pair) for pair in pairs)
        return offset_losses[0] > exact_loss and bool(np.allclose(offset_losses, offset_losses[0]))

    def _broadcasts_labels(self) -> bool:
        """Whether labels of the shape (rows,) would be compared with every row's output."""
        if (self._labels.shape, self._shape) != ((2,), (2, 1)):
            return False
        labels, outputs = np.array([0, 1]), np.array([[0.1], [0.9]])
        column_loss = self._compute_loss(labels[:, None], outputs, (2, 1))
        return column_loss < self._compute_loss(labels, outputs) - 1e-6

    def _compute_loss(self, labels: Any, outputs: Any, label_shape: Shape | None = None) -> float:
        """Broadcasts `labels` and `outputs`, and returns their loss, or NaN if it rejects them."""
        labels = np.broadcast_to(labels, label_shape or self._labels.shape)
        outputs = np.broadcast_to(outputs, self._shape)
        arguments = (
            tree.map_structure(ops.convert_to_tensor, self._inputs),
            ops.cast(labels, self._labels.dtype),
            ops.cast(outputs, self._prediction.dtype),
        )
        try:
            with (
                get_backend().translate_errors(),
                get_model_support().check_indices(),
                keras.StatelessScope(collect_losses=True),
            ):
                loss = keras_private_api.compute_loss(self._model, *arguments, None, False)
        except (ValueError, TypeError, IndexError):
            return np.nan
        return float(np.mean(np.asarray(loss)))


def are_shapes_compatible(left: Shape, right: Shape) -> bool:
    """Whether a Keras loss compares these shapes elementwise. It drops a last dimension of 1."""
    left, right = (shape[:-1] if shape[-1:] == (1,) else shape for shape in (left, right))
    return tuple(left) == tuple(right)


def has_softmax(graph: InferenceGraph, prediction: Tensor) -> bool:
    """Whether `prediction` is a distribution over its last axis.

    The trace decides where it can, because two untrained sigmoid outputs also sum to 1.
    """
    if graph.output_activation == "other":
        return are_probabilities(np.asarray(prediction))
    return graph.output_activation == "softmax"
