"""Detects a file whose day-month order is ambiguous, although another file's is not."""

from dataclasses import dataclass, field
from math import inf, log
from typing import Any

import numpy as np

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.tabular.dates import DateParser

_MIN_AMBIGUOUS_COUNT = 10  # by chance, fewer dates may all have a day of at most 12
_MIN_PROVEN_FILES = 3
_MIN_SPAN_RATIO = 5


@dataclass
class _DayRange:
    min_day: float = inf
    max_day: float = -inf

    def add_days(self, days: Array) -> None:
        self.min_day = float(np.fmin.reduce(days, initial=self.min_day))
        self.max_day = float(np.fmax.reduce(days, initial=self.max_day))

    @property
    def log_length(self) -> float:
        return log(self.max_day - self.min_day + 1)


@dataclass
class _FileDates:
    """One file's dates. `is_proven` is true if some date fits only the column's order."""

    is_proven: bool = False
    ambiguous_row_count: int = 0
    ambiguous_days: set[float] = field(default_factory=set)
    span: _DayRange = field(default_factory=_DayRange)
    swapped_span: _DayRange = field(default_factory=_DayRange)


class DateOrderChecker:
    """Checks for each file that the dates in `column` support the inferred day-month order."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._files: dict[str, _FileDates] = {}

    def add_block(self, parser: DateParser, cells: Any, days: Array, file: str) -> None:
        """Records the `days` that `parser` produced from the `cells` of `file`."""
        first_field = parser.format[:2]
        separator = parser.format[2:3]
        second_field = parser.format[3:5]
        if {first_field, second_field} != {"%d", "%m"}:
            return
        dates = self._files.setdefault(file, _FileDates())
        dates.span.add_days(days)
        if dates.is_proven:
            return
        swapped_days, is_invalid = DateParser(
            second_field + separator + first_field + parser.format[5:]
        ).parse_cells(cells)
        dates.is_proven = bool(is_invalid.any())
        dates.swapped_span.add_days(swapped_days)
        ambiguous_days = np.floor(days[np.abs(swapped_days - days) > 0])
        dates.ambiguous_row_count += len(ambiguous_days)
        dates.ambiguous_days.update(np.unique(ambiguous_days)[:_MIN_AMBIGUOUS_COUNT].tolist())

    def check_files(self) -> None:
        """Raises if a file has more ambiguous dates than chance explains."""
        proven_lengths = [
            dates.span.log_length for dates in self._files.values() if dates.is_proven
        ]
        has_reference = len(proven_lengths) >= _MIN_PROVEN_FILES
        typical_log_length = float(np.median(proven_lengths)) if has_reference else 0
        for file, dates in self._files.items():
            if dates.is_proven or dates.ambiguous_row_count < _MIN_AMBIGUOUS_COUNT:
                continue
            if not (has_reference and _is_ambiguous_by_chance(dates, typical_log_length)):
                raise UsageError(
                    f"Every date in '{self._column}' of {file} could have the day or the month "
                    "first. If all files agree, set dataset.dates=day_first or month_first."
                )


def _is_ambiguous_by_chance(dates: _FileDates, typical_log_length: float) -> bool:
    """Whether `dates` has few distinct days and a span close to that of the proven files."""
    error, swapped_error = (
        abs(span.log_length - typical_log_length) for span in (dates.span, dates.swapped_span)
    )
    has_few_days = len(dates.ambiguous_days) < _MIN_AMBIGUOUS_COUNT
    return has_few_days and error < swapped_error + log(_MIN_SPAN_RATIO)
