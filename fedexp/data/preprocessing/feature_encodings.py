"""Encoders for numeric, categorical and array columns.

An encoder with parameters is fitted by `partial_fit` on each chunk, and then `finalize_fit`.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import tau

import numpy as np

from fedexp.core.types.values import Array
from fedexp.data.io.file_discovery import get_natural_sort_key

MAX_CATEGORIES = 256
MIN_LEARNED_MISSING_FRACTION = 0.01
_PERIOD_NAMES = {365.2425: "of year", 7.0: "of week", 1.0: "of day"}
DATE_PERIODS = list(_PERIOD_NAMES)


def normalize_category(value: str) -> str:
    """Returns `value` with case, character width and spacing normalized, and no final period."""
    words = unicodedata.normalize("NFKC", value).casefold().split()
    return " ".join(words).removesuffix(".") or value


@dataclass
class NumericEncoder:
    """Standardizes a number or a date, and imputes a missing value with the mean.

    Attributes:
        column: The column's name.
        is_date: Whether the values are dates, in days since 1970.
        mean: The mean of the training rows.
        deviation: Their standard deviation.
        has_missing_indicator: Whether a last output is 1 for a missing value. Fitting sets it if
            a training row has a missing value.
        periods: The periods, in days, for which a date also gives the sine and cosine of its phase.
        keeps_missing: Whether a missing value stays NaN and the result is float64, for analytics.
    """

    column: str
    is_date: bool = False
    mean: float = 0.0
    deviation: float = 1.0
    has_missing_indicator: bool = False
    periods: list[float] = field(default_factory=list)
    keeps_missing: bool = False

    def __post_init__(self) -> None:
        self._count, self._sum_of_squared_deviations, self._has_time_of_day = 0, 0.0, False

    @property
    def output_names(self) -> list[str]:
        suffixes = [
            f"{function} {_PERIOD_NAMES[period]}"
            for period in self.periods
            for function in ("sine", "cosine")
        ]
        suffixes += ["gap"] * self.has_missing_indicator
        return [self.column, *(f"{self.column} ({suffix})" for suffix in suffixes)]

    def partial_fit(self, values: Array, is_training: Array) -> None:
        """Merges the moments of `values[is_training]`, stably (Chan, Golub and LeVeque)."""
        values = values[is_training]
        present = values[~np.isnan(values)].astype(np.float64, copy=False)
        self.has_missing_indicator |= len(present) < len(values)
        if len(present):
            delta, total_count = float(present.mean()) - self.mean, self._count + len(present)
            between_variance = delta**2 * self._count / total_count
            variance = float(present.var()) + between_variance
            self._sum_of_squared_deviations += len(present) * variance
            self.mean, self._count = self.mean + delta * len(present) / total_count, total_count
            self._has_time_of_day |= self.is_date and bool((present % 1).any())

    def finalize_fit(self) -> None:
        """Sets `deviation`, which is never 0, and `periods`."""
        deviation = (self._sum_of_squared_deviations / max(self._count, 1)) ** 0.5
        is_constant = deviation <= 1e-14 * abs(self.mean)
        self.deviation = max(abs(self.mean), 1.0) if is_constant else deviation
        self.periods = DATE_PERIODS[: 2 + self._has_time_of_day] if self.is_date else []

    def encode(self, values: Array) -> Array:
        """Returns a row for each of `values`, with a column for each of `output_names`."""
        is_missing = np.isnan(values)
        outputs = [(values - self.mean) / self.deviation]
        for period in self.periods:
            phase = values % period * (tau / period)
            outputs += [np.sin(phase), np.cos(phase)]
        dtype = np.float64 if self.keeps_missing else np.float32
        encoded = np.array([*outputs, is_missing] if self.has_missing_indicator else outputs, dtype)
        encoded[: len(outputs), is_missing] = np.nan if self.keeps_missing else 0
        return encoded.T


@dataclass
class OneHotEncoder:
    """One-hot encodes the most frequent training categories. Any other is treated as missing.

    Its methods take indices into the `input_values` of the last `bind_input_values`.

    Attributes:
        column: The column's name.
        is_exact: Whether categories are compared as they are, without `normalize_category`.
        values: The category of each output.
        missing_encoding: The outputs for a missing value. If empty, they are all zero.
        keeps_missing: Whether a missing value is NaN and an unseen category is all zeros.
    """

    column: str
    is_exact: bool
    values: list[str] = field(default_factory=list)
    missing_encoding: list[float] = field(default_factory=list)
    keeps_missing: bool = False

    @property
    def output_names(self) -> list[str]:
        return [f"{self.column}={value}" for value in self.values]

    def bind_input_values(self, input_values: list[str], by_value: bool = False) -> None:
        """Sets the categories that later indices refer to, and resets the counts."""
        self.input_values, self._counts = input_values, np.zeros(len(input_values) + 1, np.int64)
        self._output_indices = self.get_output_indices(input_values, by_value)

    def get_output_indices(self, input_values: Sequence[str], by_value: bool = False) -> Array:
        """Returns the output index of each of `input_values` or -1, then -1 for a missing value.

        With `by_value`, leading zeros are optional: a DataFrame has 2139 where a file had 02139.
        """
        get_key = str if self.is_exact else normalize_category
        indices = {get_key(value): index for index, value in enumerate(self.values)}
        unpadded_indices = {
            value.lstrip("0"): index
            for index, value in enumerate(self.values)
            if by_value and value.isdigit()
        }
        output_indices = [
            indices.get(get_key(value), unpadded_indices.get(value, -1)) for value in input_values
        ]
        return np.array([*output_indices, -1])

    def partial_fit(self, indices: Array, is_training: Array) -> None:
        """Counts the categories of `indices[is_training]`. The last count is of missing values."""
        size = len(self._counts)
        self._counts += np.bincount(indices[is_training] % size, minlength=size)

    def finalize_fit(self) -> None:
        """Sets `values` to the most frequent categories, and chooses `missing_encoding`."""
        counts = dict(zip(self.input_values, self._counts[:-1].tolist(), strict=True))
        ranking = sorted((-count, value) for value, count in counts.items() if count)
        self.values = sorted(
            (value for _, value in ranking[:MAX_CATEGORIES]),
            key=lambda value: (get_natural_sort_key(normalize_category(value)), value),
        )
        value_counts = [counts[value] for value in self.values]
        encoded_count, row_count = sum(value_counts), int(self._counts.sum())
        # All zeros would be far from every training row, unless enough of those are all zeros.
        # With one value, its frequency of 1 would make it indistinguishable from a missing one.
        min_fraction = MIN_LEARNED_MISSING_FRACTION if len(self.values) > 1 else 0
        if row_count - encoded_count <= min_fraction * row_count:
            self.missing_encoding = [count / encoded_count for count in value_counts]
        self.bind_input_values(self.input_values)

    def encode(self, indices: Array) -> Array:
        """Returns a float32 row for each of `indices`, with a column for each of `values`."""
        output_indices = self._output_indices[indices]
        encoded = (output_indices[:, None] == np.arange(len(self.values))).astype(np.float32)
        if self.keeps_missing:
            encoded[indices < 0] = np.nan
        elif self.missing_encoding:
            encoded[output_indices < 0] = self.missing_encoding
        return np.asarray(encoded)


@dataclass
class ArrayEncoder:
    """An array or image column, which needs no fitting. `Encoder` scales an image's pixels.

    Attributes:
        column: The column's name.
        is_image: Whether the values are pixels.
        bit_depth: The bits per pixel of an image that was read as an array.
        keeps_precision: Whether float64 stays float64, instead of becoming float32.
    """

    column: str
    is_image: bool
    bit_depth: int = 8
    keeps_precision: bool = False

    @property
    def output_names(self) -> list[str]:
        return [self.column]

    def encode(self, values: Array) -> Array:
        """Casts booleans, and by default float64, to float32. Other `values` are unchanged."""
        is_narrowed = values.dtype == np.float64 and not self.keeps_precision
        return values.astype(np.float32) if is_narrowed or values.dtype == bool else values
