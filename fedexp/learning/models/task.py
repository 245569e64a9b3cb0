"""The prediction task that a model's loss defines. Data, metrics and prediction all follow it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array

TaskKind = Literal["binary", "multiclass", "multilabel", "regression", "other"]
OutputKind = Literal["logits", "probabilities", "margins", "values"]
LabelEncoding = Literal["indices", "one_hot", "indicators", "values"]

_CHUNK_ELEMENT_COUNT = 2**22


@dataclass(frozen=True)
class Task:
    """What a model predicts, and how its labels are encoded. `preprocessing.json` has the fields.

    Attributes:
        kind: "other" covers several outputs, embeddings and CTC, where only the loss is defined.
        output_kind: What the values of the output mean.
        label_encoding: How a batch holds a label. "indicators" is 0 or 1 for each output.
        output_count: The size of `class_axis` in the output.
        class_axis: The negative index of the output's axis of classes.
        ignore_class: The label that is not scored. With a custom loss, no negative label is.
        averages_ignored: Whether a custom loss counts unscored labels, as zeros, in its mean.
        is_per_token: Whether a row has a label for each token, step or pixel.
        has_output_mask: Whether the output carries a Keras mask.
        adds_output_axis: Whether the output lacks the last axis, of size 1, that a loss reduces.
        reshapes_labels: Whether the loss needs the labels in the shape of the output.
        expands_labels: Whether the loss needs the class indices as one-hot vectors.
        is_shift_invariant: Whether the loss depends only on the output minus the label.
        stock_loss_name: The function name of a built-in Keras loss, or `None` for a custom one.
    """

    kind: TaskKind = "other"
    output_kind: OutputKind = "values"
    label_encoding: LabelEncoding = "values"
    output_count: int = 0
    class_axis: int = -1
    ignore_class: int | None = None
    averages_ignored: bool = False
    is_per_token: bool = False
    has_output_mask: bool = False
    adds_output_axis: bool = False
    reshapes_labels: bool = False
    expands_labels: bool = False
    is_shift_invariant: bool = False
    stock_loss_name: str | None = None

    @property
    def is_classification(self) -> bool:
        return self.kind in ("binary", "multiclass", "multilabel")

    @property
    def class_count(self) -> int:
        """The number of classes, or of labels in a multilabel task."""
        return 2 if self.kind == "binary" else self.output_count

    def check_labels(self, model_name: str, labels: Array) -> None:
        """Raises `UsageError` for `labels` outside the domain of a built-in loss."""
        if self.stock_loss_name is None or not self.is_classification:
            return
        is_index = self.label_encoding == "indices"
        min_label = -1 if self.output_kind == "margins" and not is_index else 0
        max_label = self.output_count - 1 if is_index else 1
        if self.label_encoding == "one_hot":  # counts are valid targets of a cross-entropy
            max_label = np.iinfo(np.int32).max
        flat_labels = labels.reshape(-1)
        for start in range(0, flat_labels.size, _CHUNK_ELEMENT_COUNT):
            chunk = flat_labels[start : start + _CHUNK_ELEMENT_COUNT]
            is_invalid = (chunk < min_label) | (chunk > max_label)
            if is_index and chunk.dtype.kind == "f":
                is_invalid |= chunk % 1 != 0
            if self.ignore_class is not None:
                is_invalid &= chunk != self.ignore_class
            if is_invalid.any():
                raise UsageError(
                    f"The outputs and the loss of {model_name} take labels from {min_label} to "
                    f"{max_label:,}, but the data has the label {chunk[is_invalid].max()}."
                )
