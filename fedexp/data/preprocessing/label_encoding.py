"""Re-encodes labels if the model's loss needs another encoding than their type implies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.data.dataset import Dataset

_INTEGER_PATTERN = re.compile(r"[-+]?\d{1,18}")


@dataclass(frozen=True)
class ModelEncoding:
    """The encoding that a model requires. With the defaults, the data's types decide.

    Attributes:
        labels: "classes" converts the labels to output indices, "values" keeps the numbers of the
            files, and "pixels" scales an image to [0, 1].
        class_count: The number of classes that the model's output distinguishes.
        ignore_class: The label that the loss ignores, if there is one.
        raw_inputs: The input columns that the model scales itself; for a table, all numeric ones.
    """

    labels: Literal["default", "classes", "values", "pixels"] = "default"
    class_count: int = 0
    ignore_class: int | None = None
    raw_inputs: tuple[str, ...] = ()


def parse_class_values(class_names: Sequence[str]) -> list[int] | None:
    """Returns `class_names` as integers, or `None` unless they are all distinct integers."""
    if not all(map(_INTEGER_PATTERN.fullmatch, class_names)):
        return None
    values = list(map(int, class_names))
    return values if len(set(values)) == len(values) else None


def assign_class_indices(
    class_names: Sequence[str], encoding: ModelEncoding, has_known_order: bool
) -> tuple[list[int], list[str]]:
    """Maps `class_names` to the model's outputs.

    Integers that are valid output indices keep their values, as they do in Keras, unless
    `has_known_order` states that `dataset.known` lists the classes.

    Returns:
        The label of each class, and the class name of each output.
    """
    values, ignore_class = parse_class_values(class_names), encoding.ignore_class
    if values is None:
        return list(range(len(class_names))), list(class_names)
    names_by_value = dict(zip(values, class_names, strict=True))
    if ignore_class is not None:
        names_by_value.pop(ignore_class, None)
    are_indices = all(0 <= value < encoding.class_count for value in names_by_value)
    if are_indices and not (has_known_order and ignore_class not in values):
        output_indices = range(encoding.class_count)
        return values, [names_by_value.get(index, str(index)) for index in output_indices]
    if ignore_class is not None and 0 <= ignore_class < len(names_by_value):
        raise UsageError(
            f"The loss has ignore_class={ignore_class}, so the labels must be the indices of the "
            f"model's {encoding.class_count:,} outputs, but they range from {min(values)} to "
            f"{max(values)}."
        )
    indices = {value: index for index, value in enumerate(names_by_value)}
    return [indices.get(value, value) for value in values], list(names_by_value.values())


def convert_labels(dataset: Dataset, encoding: ModelEncoding, is_label_known: bool) -> Dataset:
    """Returns `dataset` with its labels as `encoding.labels` requires.

    `is_label_known` states that `dataset.known` has an entry for the label.
    """
    if encoding.labels not in ("classes", "values"):
        return dataset
    label_name = dataset.label_name or "label"
    if dataset.scales_label and is_label_known:
        raise UsageError(
            f"dataset.known.{label_name} would standardise the label, but the model's loss or "
            "output activation needs it unscaled. Remove that entry"
            + f", or set dataset.types={{{label_name}:category}}" * (encoding.labels == "classes")
            + "."
        )
    dataset = replace(dataset, scales_label=False)
    if encoding.labels == "values":
        values = parse_class_values(dataset.class_names or ())
        labels = [np.take(values, split.y) if values else split.y for split in dataset.splits]
        return dataset.replace_labels([y.astype(np.float32) for y in labels], None)
    if dataset.class_names is None:
        dataset = _convert_to_classes(dataset, label_name, encoding.class_count)
    indices, class_names = assign_class_indices(dataset.class_names or (), encoding, is_label_known)
    labels = [np.array(indices, np.int32)[split.y] for split in dataset.splits]
    return dataset.replace_labels(labels, class_names)


def _convert_to_classes(dataset: Dataset, label_name: str, class_count: int) -> Dataset:
    values = np.unique(np.concatenate([split.y for split in dataset.splits]))
    if (values % 1).any() or len(values) > class_count + 1:  # one may be the ignored class
        raise UsageError(
            f"The model's loss needs at most {class_count:,} classes, but the label "
            f"'{label_name}' has {len(values):,} distinct numbers, from {values[0]:g} to "
            f"{values[-1]:g}."
        )
    labels = [np.searchsorted(values, split.y) for split in dataset.splits]
    return dataset.replace_labels(labels, [str(int(value)) for value in values])
