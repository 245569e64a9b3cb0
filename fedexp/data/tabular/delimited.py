"""Reads CSV and TSV files. All cells are read as strings; types are inferred later."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedexp.core.errors import UsageError
from fedexp.data.tabular.limits import MAX_ROW_BYTES, read_bounded_lines
from fedexp.data.tabular.row_blocks import (
    HEADER_SEARCH_ROWS,
    RowBlock,
    build_string_blocks,
    check_header,
    check_row_sizes,
    drop_empty_rows,
    normalize_header,
    open_text,
    score_header,
)

_HEAD_CHARACTERS = 2**20
_SEPARATORS = ",;\t|"

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


class DelimitedLayout(NamedTuple):
    """The dialect and the header of a delimited file.

    Attributes:
        header_row: The header's 1-based row number.
        header_line_count: The lines up to the header's end. A quoted cell may span several.
        has_space_before_quotes: Whether a space separates delimiters from opening quotes.
    """

    separator: str
    header_row: int
    header_line_count: int
    header: list[str]
    has_space_before_quotes: bool
    is_quoted: bool = True


def read_delimited(
    path: Path, expected_columns: Collection[str], encoding: str
) -> Iterator[RowBlock]:
    """Yields the rows of `path`. The header is the row that best matches `expected_columns`."""
    try:
        layout = _infer_layout(path, expected_columns, encoding)
        check_header(layout.header, expected_columns, str(path))
        names = normalize_header(layout.header, str(path))
        # Arrow is several times faster, but treats a quote after a space as part of the cell.
        read_rows = (
            _read_with_csv_module
            if layout.has_space_before_quotes and layout.is_quoted
            else _read_with_arrow
        )
        blocks = read_rows(path, layout, names, encoding)
        yield from drop_empty_rows(_validate_quoting(blocks, path, layout, encoding))
    except (UnicodeError, pa.ArrowInvalid, csv.Error) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise UsageError(
                f"{path} is not valid {encoding}: {error}. Save it as 'CSV UTF-8', or set "
                "dataset.encoding, as in dataset.encoding=cp1252 or utf-16."
            ) from error
        raise UsageError(
            f"{path} cannot be read: {error}. Check for an unclosed quote mark; "
            f"there is a limit of {MAX_ROW_BYTES >> 20} MiB for a row."
        ) from error


def _infer_layout(path: Path, expected_columns: Collection[str], encoding: str) -> DelimitedLayout:
    """Infers the separator, the quoting and the header from the start of `path`."""
    with open_text(path, encoding) as file:
        head = file.read(_HEAD_CHARACTERS)
        if len(head) == _HEAD_CHARACTERS:  # complete the last row, which may be the header
            file_lines = read_bounded_lines(file, str(path), head.count("\n") + 1)
            head += next(file_lines, "")
    layouts = []
    for separator in _SEPARATORS:
        rows = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
        has_space_before_quotes = f'{separator} "' in head
        with suppress(csv.Error):
            for row_number, row in enumerate(islice(rows, HEADER_SEARCH_ROWS), start=1):
                layouts.append(
                    DelimitedLayout(
                        separator, row_number, rows.line_num, row, has_space_before_quotes
                    )
                )
    if not layouts:
        raise UsageError(f"{path} has no rows.")
    layout = max(layouts, key=lambda layout: score_header(layout.header, expected_columns))
    if layout.separator != "\t":
        return layout
    # Most TSV files do not use quoting, so a cell may start with a literal quote mark.
    quoting_error = _find_quoting_error(io.StringIO(head, newline=""), layout)
    is_truncated = len(head) >= _HEAD_CHARACTERS and "end of data" in str(quoting_error)
    layout = layout._replace(is_quoted=not quoting_error or is_truncated)
    first_data_row = next(
        csv.reader(head.splitlines()[layout.header_line_count :][:1], delimiter="\t"), []
    )
    # R's write.table omits the header cell of the row names.
    has_row_names = len(first_data_row) == len(layout.header) + 1 and head.startswith('"')
    return layout._replace(header=["", *layout.header]) if has_row_names else layout


def _find_quoting_error(
    lines: Iterable[str], layout: DelimitedLayout
) -> tuple[int, csv.Error] | None:
    """Returns the row number and the error of the first invalid quote in `lines`, if any."""
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True)
    row_number = 1
    try:
        for _ in reader:
            row_number += 1
    except csv.Error as error:
        return row_number, error
    return None


def _validate_quoting(
    blocks: Iterable[RowBlock], path: Path, layout: DelimitedLayout, encoding: str
) -> Iterator[RowBlock]:
    """Yields `blocks`, and validates the file's quoting once a cell contains a line break.

    An unclosed quote would otherwise merge many rows into one cell.
    """
    is_checked = not layout.is_quoted
    for block in blocks:
        texts = (cells.buffers()[2].to_pybytes() for cells in block.cells.values())
        if not is_checked and any(b"\n" in text or b"\r" in text for text in texts):
            with open_text(path, encoding) as file:
                lines = read_bounded_lines(file, str(path))
                is_checked, quoting_error = True, _find_quoting_error(lines, layout)
            if quoting_error:
                raise UsageError(
                    f"Row {quoting_error[0]:,} of {path} has a quote mark that does not close "
                    f"its cell ({quoting_error[1]}). Inside a quoted cell, double each quote mark."
                )
        yield block


def _read_with_csv_module(
    path: Path, layout: DelimitedLayout, names: list[str], encoding: str
) -> Iterator[RowBlock]:
    with open_text(path, encoding) as file:
        lines = read_bounded_lines(file, str(path))
        reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
        rows = islice(enumerate(reader, start=1), layout.header_row, None)
        complete_rows = (
            (row_number, row)
            for row_number, row in rows
            if len(row) == len(names) or _check_row_is_blank(path, row_number, row, names)
        )
        yield from build_string_blocks(str(path), names, complete_rows)


def _read_with_arrow(
    path: Path, layout: DelimitedLayout, names: list[str], encoding: str
) -> Iterator[RowBlock]:
    ragged_rows: list[Any] = []

    def record_ragged_row(row: Any) -> str:
        ragged_rows.append(row)
        return "skip"

    reader = pa.csv.open_csv(
        path,
        pa.csv.ReadOptions(
            use_threads=False,  # with threads, invalid rows have no row number
            block_size=MAX_ROW_BYTES * (1 + len(names) // 4096),
            skip_rows=layout.header_line_count,
            column_names=names,
            encoding=encoding,
        ),
        pa.csv.ParseOptions(
            delimiter=layout.separator,
            quote_char='"' if layout.is_quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=record_ragged_row,
        ),
        pa.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    skipped_numbers: list[int] = []

    def check_ragged_rows() -> None:
        while len(skipped_numbers) < len(ragged_rows):
            row = ragged_rows[len(skipped_numbers)]
            skipped_numbers.append(row.number - layout.header_line_count + layout.header_row)
            cells = next(csv.reader(io.StringIO(row.text, newline=""), delimiter=layout.separator))
            _check_row_is_blank(path, skipped_numbers[-1], cells, names)

    next_row_number = layout.header_row + 1
    for batch in reader:
        check_ragged_rows()
        row_numbers = np.arange(next_row_number, next_row_number + len(batch))
        next_row_number += len(batch)
        row_numbers += np.searchsorted(
            skipped_numbers - np.arange(len(skipped_numbers)), row_numbers, side="right"
        )
        block = RowBlock(str(path), row_numbers, dict(zip(names, batch.columns, strict=True)))
        check_row_sizes(block, batch.columns)
        yield block
    check_ragged_rows()


def _check_row_is_blank(path: Path, row_number: int, row: Sequence[str], names: list[str]) -> bool:
    """Raises unless the ragged `row` is blank. Returns False, so that a filter drops the row."""
    if "".join(row).strip():
        raise UsageError(
            f"Row {row_number:,} of {path} has {len(row)} cell{'s' * (len(row) > 1)}, "
            f"but the header has {len(names)}. It starts with {row[0][:60]!r}. "
            "Correct or delete the row."
        )
    return False
