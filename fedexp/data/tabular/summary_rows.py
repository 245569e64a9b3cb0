"""Rejects a row that holds a sum or another statistic of the other rows."""

import re
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.tabular.row_blocks import RowBlock

_TOTAL = r"((grand|sub)[ -]?)?totals?|sum|summe|(ins)?gesamt|overall"
_ALL_CLIENTS = r"all (sites|cent(er|re)s|hospitals|clinics|clients|patients|regions|groups)"
# A client with such a name is always a summary row.
TOTAL_NAME = re.compile(rf"({_TOTAL}|{_ALL_CLIENTS}|.+ (sub)?total) ?([:(].*)?", re.IGNORECASE)
# A category may have such a value, so the row's numbers must confirm it.
SUMMARY_NAME = re.compile(
    rf"({TOTAL_NAME.pattern})|(all|combined|pooled|mean|average|avg|median|mittelwert)\b.{{0,20}}"
    r"|(sub)?total\b.{0,20}",
    re.IGNORECASE,
)
# Matched only in a file's last rows, in a category or text column.
FOOTER_NAME = re.compile(
    r"(mean|average|avg|median|n|count|sd|st\.? ?d(ev)?|(std\.?|standard) dev(iation)?)[.:]?",
    re.IGNORECASE,
)
FOOTER_ROWS, _MAX_NAMED_ROWS = 5, 20
_SUM_TOLERANCE = 1e-4  # a spreadsheet sums unrounded values
_MEAN_TOLERANCE = 0.1  # in standard deviations
_UNNAMED_MEAN_TOLERANCE = 0.02
_MIN_TERMS, _MIN_TERMS_OF_ONE_COLUMN = 3, 20


def raise_summary_row_error(location: str, evidence: str) -> NoReturn:
    raise UsageError(f"{location} {evidence}, so it seems to be a summary row. Delete it.")


class SummaryRowDetector:
    """Compares one file's first, last and summary-named rows with the statistics of `columns`."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns
        self._moments = np.zeros((5, len(columns)))
        self._first_row: tuple[str, Array, bool] | None = None
        self._named_row_budget = _MAX_NAMED_ROWS

    def add_block(self, block: RowBlock, values: Array, is_named: Array, is_unique: Array) -> None:
        """Checks the candidate rows of `block` against the rows before them.

        Args:
            values: The numbers, of shape (columns, rows).
            is_named: Marks the rows with a cell that matches `SUMMARY_NAME`.
            is_unique: Marks the rows whose summary name is in no other row.
        """
        row_count = values.shape[1]
        if self._first_row is None:
            self._first_row = block.describe_row(0), values[:, 0].copy(), bool(is_unique[0])
        named_indices = np.flatnonzero(is_named)[: self._named_row_budget].tolist()
        self._named_row_budget -= len(named_indices)
        start = 0
        for index in sorted({*named_indices, *range(max(0, row_count - FOOTER_ROWS), row_count)}):
            self._moments += _compute_moments(values[:, start:index])
            self._check_row(
                block.describe_row(index), values[:, index], self._moments, is_unique[index]
            )
            start = index
        self._moments += _compute_moments(values[:, start:])

    def check_first_row(self) -> None:
        """Checks the file's first row against all other rows."""
        if self._first_row is not None:
            location, row, is_unique = self._first_row
            self._check_row(
                location, row, self._moments - _compute_moments(row[:, None]), is_unique
            )

    def _check_row(self, location: str, row: Array, moments: Array, has_unique_name: bool) -> None:
        counts, term_counts, fraction_counts, sums, square_sums = moments
        present_count = np.count_nonzero(~np.isnan(row))
        # A sum of terms of one sign is larger than any of them, which rules out chance near 0.
        is_sum = np.abs(row - sums) <= _SUM_TOLERANCE * np.abs(sums)
        is_sum &= (row**2 > square_sums) & (term_counts >= _MIN_TERMS)
        is_conclusive = (
            is_sum.sum() > 1 or (is_sum & (term_counts >= _MIN_TERMS_OF_ONE_COLUMN)).any()
        )
        if is_sum.any() and (
            has_unique_name or (is_conclusive and 2 * is_sum.sum() >= present_count)
        ):
            column = self.columns[is_sum.argmax()]
            raise_summary_row_error(location, f"has the sum of the column '{column}'")
        means = sums / np.maximum(counts, 1)
        standard_deviations = np.sqrt(np.maximum(square_sums / np.maximum(counts, 1) - means**2, 0))
        statistics = {"mean": means}
        if has_unique_name:
            statistics |= {"standard deviation": standard_deviations, "count": counts}
        elif present_count < 2 or not ((row % 1 > 0) & (fraction_counts == 0)).any():
            return  # without a name, the evidence is a fraction in a column of integers
        tolerance = _MEAN_TOLERANCE if has_unique_name else _UNNAMED_MEAN_TOLERANCE
        min_count = _MIN_TERMS if has_unique_name else _MIN_TERMS_OF_ONE_COLUMN
        for name, expected in statistics.items():
            is_match = (np.abs(row - expected) < tolerance * standard_deviations) & (
                counts >= min_count
            )
            is_match = row == expected if name == "count" else is_match
            if is_match.sum() > (present_count / 2 if has_unique_name else present_count - 1):
                column = self.columns[is_match.argmax()]
                raise_summary_row_error(location, f"has the {name} of the column '{column}'")


def _compute_moments(values: Array) -> Array:
    """Returns per column the value, nonzero and fraction counts, the sum and the sum of squares."""
    is_present = ~np.isnan(values)
    filled = np.where(is_present, values, 0)
    counts = (
        np.count_nonzero(mask, axis=1) for mask in (is_present, filled, filled != np.rint(filled))
    )
    return np.array([*counts, filled.sum(1), np.einsum("ij,ij->i", filled, filled)])
