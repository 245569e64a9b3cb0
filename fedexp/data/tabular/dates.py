"""Parses dates and times, and lists the formats that a column may have."""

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
from fedexp.data.tabular.numbers import NumberParser

ISO_FORMAT, SERIAL_FORMAT = "ISO8601", "serial"
_SERIAL_OF_1970, _DAYS_TO_2040 = 25_569, 25_567
_FORMAT_PREFIXES = {"day_first": "%d/%m/", "month_first": "%m/%d/"}
_UNAMBIGUOUS_FORMATS = (
    "%Y%m%d",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d%b%Y",
    "%d%b%y",
    "%b %d, %Y",
    "%B %d, %Y",
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", ":%H:%M:%S")
_DATE_PATTERN = (
    r"^(\d+[-/.]\d+[-/.]\d+|\d{4}-\d\d$|\d+[- ]?[A-Za-z]{3,9}[- ]?\d+|[A-Za-z]{3,9} \d+, )"
)


@dataclass(frozen=True)
class DateParser:
    """Parses dates in `format` to days since 1970. Times with a time zone are converted to UTC."""

    format: str = ISO_FORMAT

    kind = "date"

    def parse_cells(self, cells: Any) -> ParseResult:
        if pa.types.is_temporal(cells.type):
            return ParseResult(_to_epoch_days(cells), np.zeros(len(cells), bool))
        if self.format == SERIAL_FORMAT:
            serials, is_invalid = NumberParser().parse_cells(cells)
            return (
                DateParser().parse_cells(cells)
                if is_invalid.all()
                else ParseResult(serials - _SERIAL_OF_1970, is_invalid)
            )
        encoded = replace_missing_with_null(
            trim_whitespace(cells.cast(pa.string()))
        ).dictionary_encode()
        days = np.append(self._parse_strings(encoded.dictionary), np.nan)
        days = days[encoded.indices.fill_null(-1).to_numpy()]
        return ParseResult(days, np.isnan(days) & encoded.is_valid().to_numpy(zero_copy_only=False))

    def _parse_strings(self, cells: Any) -> Array:
        if self.format == ISO_FORMAT:
            with suppress(pa.ArrowInvalid):
                return _to_epoch_days(cells)
        import pandas as pd

        days = np.full(len(cells), np.nan)
        for time_format in _TIME_FORMATS[:1] if self.format == ISO_FORMAT else _TIME_FORMATS:
            text = cells.filter(is_unparsed := np.isnan(days)).to_pandas()
            timestamps = pd.to_datetime(
                text, format=self.format + time_format, errors="coerce", utc=True
            )
            days[is_unparsed] = _to_epoch_days(pa.array(timestamps))
        # pandas parses the year 45 as 2045, but 1945 is as likely, so such a date is invalid.
        return np.where(days >= _DAYS_TO_2040, np.nan, days) if "%y" in self.format else days


def list_date_parsers(
    sample: Any, order: str | None, is_declared: bool = False
) -> list[DateParser]:
    """Returns the candidate parsers for the strings in `sample`.

    Args:
        sample: Cells of one column.
        order: `day_first`, `month_first`, or None for both.
        is_declared: Whether the column is declared a date, so that any cell may be one.
    """
    if not (is_declared or pc.any(pc.match_substring_regex(sample, _DATE_PATTERN)).as_py()):
        return []
    if not DateParser().parse_cells(sample).is_invalid.any():
        return [DateParser()]
    prefixes = [_FORMAT_PREFIXES[order]] if order else _FORMAT_PREFIXES.values()
    numeric_formats = [prefix + year for prefix in prefixes for year in ("%Y", "%y")]
    formats = [
        pattern.replace("/", separator) for pattern in numeric_formats for separator in "/.-"
    ]
    return list(map(DateParser, [ISO_FORMAT, *formats, *_UNAMBIGUOUS_FORMATS]))


def infer_numeric_date_format(name: str, values: Array) -> str | None:
    """Returns the format if the column `name` stores dates as the numbers `values`, else None."""
    present = values[~np.isnan(values)]
    if "date" not in name.split("_") or not present.size:
        return None
    is_yyyymmdd = np.all((abs(present - 2e7) < 1e6) & (present % 1 == 0))
    return (
        "%Y%m%d"
        if is_yyyymmdd
        else SERIAL_FORMAT
        if np.all(abs(present - 35_000) < 25_000)
        else None
    )


def _to_epoch_days(cells: Any) -> Array:
    zone = None if is_text(cells) else getattr(cells.type, "tz", None)
    microseconds = cells.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
    return np.asarray(
        microseconds.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / 864e8
    )
