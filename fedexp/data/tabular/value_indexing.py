"""Assigns final indices to the classes of a label column and to the clients."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.io.file_discovery import get_natural_sort_key
from fedexp.data.preprocessing.feature_encodings import normalize_category

MAX_CLASSES = 100_000
MAX_INFERRED_CLASSES = 20  # an integer label with more distinct values is a regression target


def sort_categories(metadata: Mapping[str, Any]) -> tuple[list[str], Array]:
    """Returns a column's categories in an order independent of the rows, and each one's rank."""
    values = metadata["values"]
    order = list(range(len(values)))
    if not metadata["is_ordered"]:
        order.sort(
            key=lambda index: (
                get_natural_sort_key(normalize_category(values[index])),
                values[index],
            )
        )
    return [values[index] for index in order], np.argsort(order).astype(np.int32)


def are_class_indices(labels: Array) -> bool:
    """Whether the integer `labels` start at 0 or 1, and densely cover many classes."""
    values = np.unique(labels)
    return bool(values[0] in (0, 1) and MAX_INFERRED_CLASSES < values[-1] < 2 * len(values))


def encode_labels(
    splits: list[Array], metadata: Mapping[str, Any], has_class_indices: bool
) -> tuple[list[Array], list[str] | None]:
    """Converts each split's parsed labels to class indices or regression targets.

    Args:
        splits: The parsed label column of each split.
        metadata: The label column's metadata.
        has_class_indices: Whether an integer label is a class index.

    Returns:
        The labels of each split, and the class names, or None if there are no classes.
    """
    if metadata["kind"] == "category":
        names, ranks = sort_categories(metadata)
        labels = [ranks[split] for split in splits]
    elif metadata["kind"] != "number":
        return splits, None
    else:
        values = np.unique(np.concatenate(splits))
        has_few_values = len(values) <= (MAX_CLASSES if has_class_indices else MAX_INFERRED_CLASSES)
        if metadata["is_declared"] or not has_few_values or (values % 1).any():
            return [
                split.astype(np.float32) if has_class_indices else split for split in splits
            ], None
        if has_class_indices and 0 <= values[0] <= values[-1] < MAX_CLASSES:
            values = np.arange(values[-1] + 1)
        names = [str(int(value)) for value in values]
        labels = [np.searchsorted(values, split).astype(np.int32) for split in splits]
    if not 1 < len(names) <= MAX_CLASSES:
        raise UsageError(
            f"A label needs from 2 to {MAX_CLASSES:,} classes, but this one has {len(names):,}."
        )
    return labels, names
