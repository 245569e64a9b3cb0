"""Infers the decimal mark of a number column separately for each file."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.tabular.column_parsers import ParseResult
from fedexp.data.tabular.numbers import NumberParser
from fedexp.data.tabular.row_blocks import RowBlock

_OTHER_MARK = {".": ",", ",": "."}
_MARK_NAMES = {".": "point", ",": "comma"}
_UNAMBIGUOUS_PATTERNS = {mark: re.compile(rf"-?\d+[{mark}](\d\d?|\d{{4,}})") for mark in ".,"}
_MIN_CELLS_FOR_MAGNITUDE = 3
_MIN_CELLS_FOR_THOUSANDS = 10
_PROBED_CELL_COUNT = 8
_HUNDRED = 100  # a column with thousands marks also has values of at least this size


@dataclass
class _FileState:
    """The evidence for one file's decimal mark.

    Attributes:
        mark: The mark in use.
        candidates: The marks that fit every cell so far.
        log_sums: For each mark, the sum of log10 of `nonzero_count` absolute values.
        ambiguous_cell: Describes the first cell, such as 1,234, whose value depends on the mark.
        is_point_only: Whether that cell has a point and no comma.
        point_count: The number of cells with a point.
        has_unmarked_hundreds: Whether a cell without a mark is at least 100.
    """

    mark: str
    candidates: set[str] = field(default_factory=lambda: set(".,"))
    log_sums: dict[str, float] = field(default_factory=lambda: dict.fromkeys(".,", 0.0))
    nonzero_count: int = 0
    ambiguous_cell: str = ""
    is_point_only: bool = False
    point_count: int = 0
    has_unmarked_hundreds: bool = False

    @property
    def suggests_thousands(self) -> bool:
        """Whether points seem to be thousands marks: three decimals would give 500.000, not 500."""
        return self.has_unmarked_hundreds and self.point_count >= _MIN_CELLS_FOR_THOUSANDS


class DecimalMarkResolver:
    """Parses the numbers of `column`, and infers each file's decimal mark.

    Args:
        column: The column's name, for error messages.
        default_mark: The mark to try first.
        training_magnitude: At prediction time, the log10 of a typical training value.
    """

    def __init__(
        self, column: str, default_mark: str, training_magnitude: float | None = None
    ) -> None:
        self._column = column
        self._default_mark = default_mark
        self._training_magnitude = training_magnitude
        self._states: dict[str, _FileState] = {}
        self._is_resolved = False
        self.needs_another_pass = False

    @property
    def proven_marks(self) -> dict[str, str]:
        """The mark of each file that has a cell which fits only one mark."""
        return {
            file: state.mark for file, state in self._states.items() if len(state.candidates) == 1
        }

    @property
    def has_comma(self) -> bool:
        return any(
            state.mark == "," and (state.ambiguous_cell or len(state.candidates) == 1)
            for state in self._states.values()
        )

    def parse_cells(self, parser: NumberParser, cells: Any, block: RowBlock) -> ParseResult:
        """Parses `cells` with the mark of `block.file`, and updates the evidence for that mark."""
        state = self._states.setdefault(block.file, _FileState(self._default_mark))
        parsed = replace(parser, decimal=state.mark).parse_cells(cells)
        if self._is_resolved:
            return parsed
        if len(state.candidates) == 2 and not _has_marks(cells, ".,"):
            _add_magnitudes(state, dict.fromkeys(".,", parsed.values))
            return parsed
        if len(state.candidates) == 2 and _starts_unambiguously(cells, state.mark):
            state.candidates = {state.mark}
        results = {state.mark: parsed}
        if len(state.candidates) == 2:
            other_mark = _OTHER_MARK[state.mark]
            results[other_mark] = replace(parser, decimal=other_mark).parse_cells(cells)
            valid_marks = {mark for mark, result in results.items() if not result.is_invalid.any()}
            if not valid_marks:
                return min(results.values(), key=lambda result: result.is_invalid.sum())
            if valid_marks == {other_mark}:
                self.needs_another_pass |= bool(state.ambiguous_cell)
                state.mark = other_mark
            state.candidates = valid_marks
        if len(state.candidates) == 2 and not state.ambiguous_cell:
            differs = np.abs(results["."].values - results[","].values) > 0
            if differs.any():
                index = int(differs.argmax())
                state.ambiguous_cell = self._describe_cell(cells, block, index)
                state.is_point_only = "," not in cells[index].as_py()
        if len(state.candidates) == 2:
            is_unmarked = results["."].values == results[","].values
            state.point_count += int(_find_marked_cells(cells, ".").sum())
            state.has_unmarked_hundreds |= bool(
                (np.abs(parsed.values[is_unmarked]) >= _HUNDRED).any()
            )
        _add_magnitudes(state, {mark: result.values for mark, result in results.items()})
        return results[state.mark]

    def check_consistency(self, cells: Any, values: Array, block: RowBlock) -> None:
        """Raises if `cells` mix both decimal marks, as in 2,501 and 3.6.

        A real thousands mark is accompanied by `values` in the hundreds, or by a fraction.
        """
        mark = self._states[block.file].mark
        if not _has_marks(cells, _OTHER_MARK[mark]):
            return
        is_grouped = _find_marked_cells(cells, _OTHER_MARK[mark])
        has_fraction = _find_marked_cells(cells, mark)
        is_mixed = is_grouped.any() and has_fraction.any() and not (is_grouped & has_fraction).any()
        if is_mixed and not (np.abs(values[~is_grouped]) >= _HUNDRED).any():
            raise UsageError(
                f"{self._describe_cell(cells, block, int(is_grouped.argmax()))}, where other rows "
                f"have small numbers with the decimal mark '{mark}'. Use one mark in a file. If "
                f"this is a thousands mark, set dataset.decimal={_MARK_NAMES[mark]}."
            )

    def resolve_ambiguous_files(self, marks_by_file: Mapping[str, Collection[str]]) -> None:
        """Chooses each ambiguous file's mark, given the marks that any column has proven."""
        if self._is_resolved:
            return
        self._is_resolved = True
        table_marks = {mark for marks in marks_by_file.values() for mark in marks}
        ambiguous_states = []
        for file, state in self._states.items():
            if len(state.candidates) == 2 and state.ambiguous_cell:
                if len(file_marks := marks_by_file.get(file, ())) == 1:
                    self._set_mark(state, *file_marks)
                else:
                    ambiguous_states.append(state)
        magnitude = self._compute_typical_magnitude()
        for state in sorted(ambiguous_states, key=lambda state: not state.is_point_only):
            self._set_mark(state, self._choose_mark(state, table_marks, magnitude))
            magnitude = self._compute_typical_magnitude() if magnitude is None else magnitude

    def _choose_mark(
        self, state: _FileState, table_marks: set[str], magnitude: float | None
    ) -> str:
        """Chooses by the other files' `magnitude`, since the two values differ 1,000-fold."""
        plausible_marks = [
            mark
            for mark, log_sum in state.log_sums.items()
            if magnitude is not None
            and abs(log_sum - magnitude * state.nonzero_count) < state.nonzero_count
        ]
        if self._training_magnitude is not None:
            default_mark = self._default_mark
        elif state.is_point_only and "," not in table_marks:
            default_mark = "" if state.suggests_thousands and not table_marks else "."
        else:
            default_mark = (
                next(iter(table_marks)) if len(table_marks) == 1 and plausible_marks else ""
            )
        if default_mark and plausible_marks != [_OTHER_MARK[default_mark]]:
            return default_mark
        # Magnitude does not override the point in 1.234, because the file may use another unit.
        would_override_point = (
            state.is_point_only and default_mark == "." and self._training_magnitude is None
        )
        has_enough_cells = state.nonzero_count >= _MIN_CELLS_FOR_MAGNITUDE
        if len(plausible_marks) == 1 and has_enough_cells and not would_override_point:
            return plausible_marks[0]
        raise UsageError(
            f"{state.ambiguous_cell}, which could have a decimal mark or a thousands mark. "
            + "Set dataset.decimal=point or comma, or write " * (self._training_magnitude is None)
            + "Write " * (self._training_magnitude is not None)
            + "it with a fourth decimal place or without the thousands mark."
        )

    def _compute_typical_magnitude(self) -> float | None:
        """Returns the log10 of a typical value in training, or else in the unambiguous files."""
        resolved_states = [
            state
            for state in self._states.values()
            if len(state.candidates) == 1 or not state.ambiguous_cell
        ]
        if self._training_magnitude is not None or not (
            value_count := sum(state.nonzero_count for state in resolved_states)
        ):
            return self._training_magnitude
        return sum(state.log_sums[state.mark] for state in resolved_states) / value_count

    def _set_mark(self, state: _FileState, mark: str) -> None:
        self.needs_another_pass |= mark != state.mark
        state.mark, state.candidates = mark, {mark}

    def _describe_cell(self, cells: Any, block: RowBlock, index: int) -> str:
        return f"{block.describe_row(index)} has '{cells[index]}' in '{self._column}'"


def parse_native_column(parser: NumberParser, cells: Any, declared_mark: str | None) -> ParseResult:
    """Parses a column that the file stores as numbers, but in which some `cells` are text."""
    parsed = replace(parser, decimal=".").parse_cells(cells)
    if declared_mark == "." or not _has_marks(cells, ","):
        return parsed
    has_comma = _find_marked_cells(cells, ",")
    if declared_mark == ",":
        comma_parsed = replace(parser, decimal=",").parse_cells(cells)
        values = np.where(has_comma, comma_parsed.values, parsed.values)
        return ParseResult(values, np.where(has_comma, comma_parsed.is_invalid, parsed.is_invalid))
    is_ambiguous = has_comma & ~_find_marked_cells(cells, ".")
    has_hundreds = (np.abs(parsed.values[~is_ambiguous]) >= _HUNDRED).any()
    return ParseResult(parsed.values, parsed.is_invalid | (is_ambiguous & ~has_hundreds))


def _find_marked_cells(cells: Any, mark: str) -> Array:
    """Returns a mask of the `cells` that have `mark` between two digits."""
    matches = pc.match_substring_regex(cells, rf"\d[{mark}]\d").fill_null(False)
    return np.asarray(matches.to_numpy(zero_copy_only=False))


def _has_marks(cells: Any, marks: str) -> bool:
    """Whether the data buffer of `cells` contains any of `marks`."""
    text = bytes(cells.buffers()[2] or b"")
    return any(mark.encode() in text for mark in marks)


def _starts_unambiguously(cells: Any, mark: str) -> bool:
    """Whether the first `cells` prove `mark`, which avoids a second parse with the other mark."""
    first_cells = cells[:_PROBED_CELL_COUNT].drop_null().to_pylist()
    return any(map(_UNAMBIGUOUS_PATTERNS[mark].fullmatch, first_cells))


def _add_magnitudes(state: _FileState, values_by_mark: Mapping[str, Array]) -> None:
    for mark, values in values_by_mark.items():
        sample = np.abs(values[:: len(values) // 1024 + 1])
        logs = np.log10(sample[(sample > 0) & (sample < inf)])
        state.log_sums[mark] += float(logs.sum())
    state.nonzero_count += len(logs)
