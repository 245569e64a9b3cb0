"""Counts the categories that a one-hot encoder has no output for, and so treats as missing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedexp.core.types.values import Array
from fedexp.data.columns import ChunkedColumns
from fedexp.data.preprocessing.feature_encodings import OneHotEncoder

_MAX_VALUES_SHOWN = 5
_MAX_CHARACTERS_SHOWN = 40


def describe_unseen_values(
    features: Sequence[Any], inputs: Sequence[Any], by_value: bool = False
) -> list[str]:
    """Returns a note for each column that has unseen categories.

    Args:
        features: The feature encoders. Only one-hot encoders are checked.
        inputs: The `Examples.x` of each split. Only `ChunkedColumns` are checked.
        by_value: As for `Encoder.encode`.
    """
    tables = [x for x in inputs if isinstance(x, ChunkedColumns)]
    values = {column.name: column.values for table in tables[:1] for column in table.columns}
    unseen_masks = {}
    for feature in features:
        if isinstance(feature, OneHotEncoder) and not feature.keeps_missing:
            mask = feature.get_output_indices(values[feature.column], by_value)[:-1] < 0
            if mask.any():
                unseen_masks[feature.column] = mask
    counts = {name: np.zeros(len(mask), np.int64) for name, mask in unseen_masks.items()}
    for table in tables if unseen_masks else ():
        for chunk in table.read_chunks():
            for name, mask in unseen_masks.items():
                counts[name] += np.bincount(chunk[name] + 1, minlength=len(mask) + 1)[1:] * mask
    return [_format_note(name, values[name], counts[name]) for name in counts if counts[name].any()]


def _format_note(column: str, values: Sequence[str], counts: Array) -> str:
    value_count, row_count = int(np.count_nonzero(counts)), int(counts.sum())
    top_indices = np.argsort(-counts, kind="stable")[: min(value_count, _MAX_VALUES_SHOWN)]
    listing = ", ".join(
        f"{values[index][:_MAX_CHARACTERS_SHOWN]!r} ({counts[index]:,})" for index in top_indices
    )
    if value_count > _MAX_VALUES_SHOWN:
        listing += f" and {value_count - _MAX_VALUES_SHOWN:,} more"
    return (
        f"Column '{column}': {row_count:,} row{'s' * (row_count > 1)} with an unseen category, "
        f"treated as missing: {listing}."
    )
