"""Encodings that the user supplies in `dataset.known`, and that are not fitted on the rows."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError, suggest_name
from fedexp.data.columns import normalize_column_name
from fedexp.data.dataset import Dataset
from fedexp.data.preprocessing.feature_encodings import (
    DATE_PERIODS,
    NumericEncoder,
    OneHotEncoder,
    normalize_category,
)
from fedexp.data.text import TokenEncoder

_MAX_VALUES_SHOWN = 6


class KnownEncodings:
    """The entries of `dataset.known`, and a record of the columns that were looked up in them.

    Args:
        entries: For each column, its mean and deviation, its levels, or its vocabulary.
        is_raw: Whether numbers, dates and weights stay unscaled, and a missing value stays NaN.
        is_private: Whether the rows are private. The entries are public, so a level may then
            match no row.
    """

    def __init__(
        self,
        entries: Mapping[str, Any] | None = None,
        is_raw: bool = False,
        is_private: bool = False,
    ) -> None:
        self._entries = {
            normalize_column_name(str(column)): entry for column, entry in (entries or {}).items()
        }
        self.is_raw, self.is_private = is_raw, is_private
        self._queried_columns: set[str] = set()

    def has_column(self, column: str) -> bool:
        """Whether `column` has an entry. It also marks that entry as used."""
        self._queried_columns.add(normalize_column_name(column))
        return normalize_column_name(column) in self._entries

    def configure_encoder(
        self, encoder: NumericEncoder | OneHotEncoder | TokenEncoder, is_label: bool = False
    ) -> bool:
        """Sets the parameters of `encoder` from its entry. Returns false if it must be fitted."""
        if isinstance(encoder, NumericEncoder | OneHotEncoder) and self.is_raw:
            encoder.keeps_missing = True
            if isinstance(encoder, NumericEncoder):
                return True
        if not self.has_column(encoder.column):
            return False
        if isinstance(encoder, NumericEncoder):
            encoder.mean, encoder.deviation = self._get_scaling(encoder)
            encoder.has_missing_indicator = not is_label
            encoder.periods = DATE_PERIODS * encoder.is_date
        elif isinstance(encoder, OneHotEncoder):
            encoder.values = self._get_levels(encoder.column, encoder.input_values)
            level_indices = encoder.get_output_indices(encoder.input_values)[:-1].tolist()
            self._check_levels(encoder.column, encoder.values, encoder.input_values, level_indices)
            if (level_count := len(encoder.values)) > 1:  # the frequencies would need fitting
                encoder.missing_encoding = [1 / level_count] * level_count
        else:
            encoder.vocabulary = self._get_vocabulary(encoder.column, encoder.unit)
        return True

    def reorder_classes(self, dataset: Dataset) -> Dataset:
        """Returns `dataset` with its classes in the order of the label's entry, if it has one."""
        label_name, class_names = dataset.label_name, dataset.class_names
        if not (label_name and class_names and self.has_column(label_name)):
            return dataset
        levels = self._get_levels(label_name, class_names)
        indices_by_name = {
            get_key(level): index
            for get_key in (normalize_category, str)
            for index, level in enumerate(levels)
        }
        level_indices = [
            indices_by_name.get(name, indices_by_name.get(normalize_category(name), -1))
            for name in class_names
        ]
        if -1 in level_indices:
            missing_class = class_names[level_indices.index(-1)]
            raise UsageError(f"dataset.known.{label_name} lacks the class '{missing_class}'.")
        self._check_levels(label_name, levels, class_names, level_indices)
        labels = [np.array(level_indices, np.int32)[examples.y] for examples in dataset.splits]
        return dataset.replace_labels(labels, levels)

    def check_all_used(self) -> None:
        """Raises `UsageError` if `has_column` was never called for one of the entries."""
        for column in self._entries:
            if column not in self._queried_columns:
                hint = suggest_name(column, self._queried_columns)
                raise UsageError(
                    f"dataset.known has '{column}', which is not an encoded column. {hint} "
                    "To encode a column that is left out, give its type in dataset.types."
                )

    def _get_levels(self, column: str, data_values: Sequence[str]) -> list[str]:
        """Returns the levels as text. YAML has parsed `true` and `1.0`, which are spelled again."""
        entry = self._entries[normalize_column_name(column)]
        is_list = isinstance(entry, list) and len(entry) > 0
        if not (is_list and all(isinstance(level, str | int | float) for level in entry)):
            raise UsageError(f"dataset.known.{column} must list its values, not {entry}.")

        def format_level(level: str | float) -> str:
            if isinstance(level, bool) and str(level) not in data_values:
                spellings = (str(level).lower(), str(level).upper())
                return next((text for text in spellings if text in data_values), str(level))
            return str(level).removesuffix(".0") if isinstance(level, float) else str(level)

        return list(dict.fromkeys(map(format_level, entry)))

    def _check_levels(
        self,
        column: str,
        levels: Sequence[str],
        data_values: Sequence[str],
        level_indices: Sequence[int],
    ) -> None:
        """Rejects a level that matches no row. `level_indices` maps `data_values` to `levels`."""
        matched_indices = set(level_indices)
        unmatched = [level for index, level in enumerate(levels) if index not in matched_indices]
        unlisted = [
            value for value, index in zip(data_values, level_indices, strict=True) if index < 0
        ]
        # Dropping a public level because no private row has it would disclose that fact.
        if not unmatched or (self.is_private and not unlisted):
            return
        fix = "list those values" if self.is_private else "remove the level"
        raise UsageError(
            f"dataset.known.{column} has the level '{unmatched[0]}', which matches no row"
            + f", while rows have the unlisted values {unlisted[:_MAX_VALUES_SHOWN]}"
            * bool(unlisted)
            + f". Correct the spelling (quote a level such as '007'), or {fix}."
        )

    def _get_scaling(self, encoder: NumericEncoder) -> tuple[float, float]:
        """Returns the mean and the standard deviation in the entry for `encoder`."""
        entry = self._entries[normalize_column_name(encoder.column)]
        try:
            mean, deviation = entry["mean"], float(entry["deviation"])
            mean = float(np.datetime64(mean, "D").astype(float) if encoder.is_date else mean)
            if len(entry) == 2 and isfinite(mean) and 0 < deviation < np.inf:
                return mean, deviation
        except (KeyError, TypeError, ValueError):
            pass
        example = (
            "{mean: '2024-06-30', deviation: 180}"
            if encoder.is_date
            else "{mean: 50, deviation: 20}"
        )
        raise UsageError(f"dataset.known.{encoder.column} must be like {example}, not {entry}.")

    def _get_vocabulary(self, column: str, unit: str) -> list[str]:
        """Returns the tokens of an entry, which is a list or one string of all the tokens."""
        entry = self._entries[normalize_column_name(column)]
        if isinstance(entry, str):
            entry = entry.split() if unit == "word" else list(entry)
        tokens = list(dict.fromkeys(map(str, entry))) if isinstance(entry, list) else []
        if not tokens or (unit == "character" and max(map(len, tokens)) > 1):
            raise UsageError(f"dataset.known.{column} must list its {unit}s, not {entry}.")
        return tokens
