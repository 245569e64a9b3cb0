"""Parses numbers with decimal marks, thousands marks, currency symbols and units."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexp.core.types.values import Array
from fedexp.data.tabular.column_parsers import (
    ParseResult,
    is_text,
    replace_missing_with_null,
    trim_whitespace,
)

_MAX_MAGNITUDE = 1e100  # so that sums of squares stay finite
_CURRENCY_SYMBOLS = "$€£¥₹"
_UNIT = re.compile(
    rf"[-(]?([{_CURRENCY_SYMBOLS}]) ?[-\d.,' ]+\)?|[-(\d.,' ]*\d\)? ?([%°{_CURRENCY_SYMBOLS}]\w?)"
)
_SPACED_UNIT = re.compile(r"[-(\d.,' ]*\d\)? ([^\W\d][^\s]{0,9})")


@dataclass(frozen=True)
class NumberParser:
    """Parses cells to float64, with the decimal mark `decimal` and an optional `unit`."""

    decimal: str = "."
    unit: str = ""

    kind = "number"

    def parse_cells(self, cells: Any) -> ParseResult:
        values = self._parse_floats(cells)
        is_invalid = np.abs(values) > _MAX_MAGNITUDE
        return ParseResult(values, is_invalid)

    def _parse_floats(self, cells: Any) -> Array:
        """Returns NaN for missing and infinity for invalid `cells`. Tries the fast paths first."""
        if not is_text(cells):
            return _cast_to_float(cells)
        if self == NumberParser():
            with suppress(pa.ArrowInvalid):
                _cast_to_float(cells[:64])  # a failing cast is slow, so probe a prefix first
                return _cast_to_float(cells)
        cells = replace_missing_with_null(trim_whitespace(cells))
        if self.decimal == "." or not pc.any(pc.match_substring(cells, ".")).as_py():
            with suppress(pa.ArrowInvalid):
                normalized = self._replace_decimal_mark(cells)
                _cast_to_float(normalized[:64])
                return _cast_to_float(normalized)
        encoded = cells.dictionary_encode()
        return _cast_to_float(_parse_formatted(self, encoded.dictionary).take(encoded.indices))

    def _replace_decimal_mark(self, cells: Any) -> Any:
        return cells if self.decimal == "." else pc.replace_substring(cells, self.decimal, ".")


def list_number_parsers(sample: Any, decimal: str | None) -> list[NumberParser]:
    """Returns the candidate parsers for `sample`, with both marks if `decimal` is None."""
    cells = _normalize_characters(sample).to_pylist()
    matches = (_UNIT.fullmatch(cell) or _SPACED_UNIT.fullmatch(cell) for cell in cells)
    unit_counts = Counter(match[match.lastindex or 0] for match in matches if match)
    common_units = [unit for unit, _ in unit_counts.most_common(1)]
    return [NumberParser(mark, unit) for unit in ("", *common_units) for mark in decimal or ".,"]


def _cast_to_float(cells: Any) -> Array:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _normalize_characters(cells: Any) -> Any:
    return pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\N{MINUS SIGN}", "-")


def _parse_formatted(parser: NumberParser, cells: Any) -> Any:
    """Parses formatted numbers, such as ($1,234.50). An invalid cell becomes infinity."""
    cells = _normalize_characters(cells)
    if parser.unit:
        cells = pc.replace_substring_regex(cells, f" ?{re.escape(parser.unit)} ?", "")
    cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
    point, group_marks = re.escape(parser.decimal), f"[{',' if parser.decimal == '.' else '.'} ']"
    # A number with thousands marks has only one kind and no exponent, so the commas in
    # 1 234,567 and 1,234E5 are decimal marks.
    groups = "|".join(rf"([{mark}]\d{{3}})+" for mark in group_marks[1:-1])
    ungrouped = rf"(\d+({point}\d*)?|{point}\d+)([eE][-+]?\d+)?"
    grouped = rf"[1-9]\d{{0,2}}({groups})({point}\d*)?"
    is_valid = pc.match_substring_regex(cells, rf"^[-+]?({ungrouped}|{grouped})$")
    normalized = parser._replace_decimal_mark(pc.replace_substring_regex(cells, group_marks, ""))
    return pc.if_else(is_valid, normalized, "inf").cast(pa.float64())
