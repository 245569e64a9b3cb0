"""`RowBlock`, the unit that every file reader yields, and helpers for headers and raw rows."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexp.core.errors import UsageError, suggest_name
from fedexp.core.types.values import Array
from fedexp.data.columns import ColumnName, normalize_column_name
from fedexp.data.tabular.limits import (
    MAX_BLOCK_BYTES,
    MAX_ROW_BYTES,
    find_oversized_row,
    raise_row_size_error,
)

MAX_COLUMNS = 20_000
HEADER_SEARCH_ROWS = 50  # the header must be among this many leading rows
BLOCK_CELLS = 2**20
MIN_BLOCK_ROWS = 512  # amortises the per-column overhead of a block
_FOOTER_ROWS = 5
_MIN_DESCENDING_NAMES = 8  # fewer values may descend by chance, as in Iris
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_TOTAL_PATTERN = re.compile(r"((grand )?totals?|sum|summe|gesamt) ?([:(].*)?", re.IGNORECASE)


class NativeFloat(str):
    """The text of a cell that the file stores as a non-integer number."""

    __slots__ = ()


class RowBlock(NamedTuple):
    """Consecutive rows of one file, with unparsed cells.

    Attributes:
        file: The file's name, for error messages.
        row_numbers: Each row's 1-based number, as an editor or a spreadsheet shows it.
        cells: An Arrow array for each column.
        row_files: Each row's file, if every row is a file.
        types: The column types that the format implies.
        native_columns: The columns with a `NativeFloat`, whose decimal mark is always a point.
        file_column: The column that was added to hold the file's name, if any.
        notes: Messages for the data report.
    """

    file: str
    row_numbers: Array
    cells: dict[str, Any]
    row_files: Sequence[str] | None = None
    types: Mapping[str, str] | None = None
    native_columns: Collection[str] = ()
    file_column: str | None = None
    notes: Sequence[str] = ()

    def describe_row(self, index: int) -> str:
        """Returns the location of the row at `index`, for an error message."""
        if self.row_files:
            return self.row_files[index]
        return f"Row {self.row_numbers[index]:,} of {self.file}"

    def filter_rows(self, mask: Array) -> "RowBlock":
        if mask.all():
            return self
        cells = {name: column.filter(mask) for name, column in self.cells.items()}
        return self._replace(row_numbers=self.row_numbers[mask], cells=cells)


def check_row_sizes(block: RowBlock, columns: Sequence[Any]) -> None:
    if (index := find_oversized_row(columns)) is not None:
        raise_row_size_error(block.describe_row(index))


def check_column_count(column_count: int, location: str) -> None:
    if column_count > MAX_COLUMNS:
        raise UsageError(f"{location} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}.")


def normalize_header(header: Sequence[str], location: str) -> list[str]:
    """Normalises the names in `header`, except those that normalising would make equal."""
    check_column_count(len(header), location)
    name_counts = Counter(map(normalize_column_name, header))
    names = [
        (
            normalize_column_name(name)
            if name_counts[normalize_column_name(name)] == 1
            else name.strip()
        )
        or format_unnamed_column(index)
        for index, name in enumerate(header)
    ]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise UsageError(f"{location} has {count} columns named '{name}'. Rename all but one.")
    annotated_names = list(map(ColumnName, names))
    for column_name, original_name in zip(annotated_names, header, strict=True):
        column_name.header = original_name
    return list(annotated_names)


def format_unnamed_column(index: int) -> str:
    return f"(column {index + 1})"


def is_unnamed(name: str) -> bool:
    return name.startswith(("(column ", "unnamed:", "__index_level_"))


def find_column(name: str, columns: Collection[str], location: str, key: str = "") -> str:
    """Returns the entry of `columns` that matches `name`, as it is or normalised.

    Args:
        location: The table's description, for the error message.
        key: The key under `dataset` that named the column, for the error message.
    """
    for candidate in (name, normalize_column_name(name)):
        if candidate in columns:
            return candidate
    named_columns = [column for column in columns if not is_unnamed(column)]
    hint = suggest_name(name, named_columns)[:500]
    if any(map(_NUMBER_PATTERN.fullmatch, named_columns)):
        hint += " If those are values, the header row is missing."
    raise UsageError(f"{location} has no column '{name}'{key and f' for dataset.{key}'}. {hint}")


def score_header(row: Sequence[str], expected: Collection[str]) -> tuple[int, int]:
    """Scores `row` as a header: by its count of `expected` names, then of non-empty cells."""
    names = [name for name in map(normalize_column_name, row) if name]
    match_count = len(set(names) & set(map(normalize_column_name, expected)))
    # pandas leaves the header of its index column empty.
    has_index_column = len(names) == len(row) - 1 > 1 and not row[0].strip()
    return match_count, len(names) + has_index_column


def check_header(header: Sequence[str], expected: Collection[str], location: str) -> None:
    """Raises if `header` has no `expected` name and looks like a row of values."""
    cells = [cell.strip() for cell in header if cell.strip()]
    numbers = [float(cell.replace(",", ".")) for cell in cells if _NUMBER_PATTERN.fullmatch(cell)]
    # Years, wavelengths and positions are column names, and they ascend; wavenumbers descend.
    is_ascending = len(numbers) > 1 and all(a < b for a, b in pairwise(numbers))
    is_descending = len(numbers) >= _MIN_DESCENDING_NAMES and all(
        a > b for a, b in pairwise(numbers)
    )
    has_values = 3 * len(numbers) >= len(cells) > 0 and not (is_ascending or is_descending)
    if has_values and not score_header(header, expected)[0]:
        raise UsageError(
            f"The header row of {location} is missing: it starts with the values "
            f"{', '.join(cells)[:80]}. Add a first row with the column names."
        )


def build_string_blocks(
    file: str, names: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]
) -> Iterator[RowBlock]:
    """Groups `rows` of (row number, one string for each of `names`) into blocks."""
    for batch in _batch_rows(file, rows, max(MIN_BLOCK_ROWS, BLOCK_CELLS // len(names))):
        row_numbers, cells = zip(*batch, strict=True)
        columns = dict(zip(names, zip(*cells, strict=True), strict=True))
        arrays = {name: pa.array(column, pa.string()) for name, column in columns.items()}
        native_columns = {
            name for name, column in columns.items() if NativeFloat in map(type, column)
        }
        yield RowBlock(file, np.array(row_numbers), arrays, native_columns=native_columns)


def _batch_rows(
    file: str, rows: Iterable[tuple[int, Sequence[str]]], max_row_count: int
) -> Iterator[list[tuple[int, Sequence[str]]]]:
    batch, batch_size = [], 0
    for row_number, cells in rows:
        if (row_size := sum(map(len, cells))) > MAX_ROW_BYTES:
            raise_row_size_error(f"Row {row_number:,} of {file}")
        batch.append((row_number, cells))
        batch_size += row_size
        if len(batch) == max_row_count or batch_size > MAX_BLOCK_BYTES:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch


def drop_empty_rows(blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
    """Yields `blocks` without their empty rows, and raises if they end in a row of totals."""
    last_block = None
    for block in blocks:
        empty_indices = np.arange(len(block.row_numbers))
        for column in block.cells.values():
            if len(empty_indices):
                lengths = pc.binary_length(pc.utf8_trim_whitespace(column.take(empty_indices)))
                empty_indices = empty_indices[lengths.fill_null(0).to_numpy() == 0]
        if len(empty_indices) < len(block.row_numbers):
            is_empty = np.isin(np.arange(len(block.row_numbers)), empty_indices)
            last_block = block.filter_rows(~is_empty)
            yield last_block
    if last_block:
        _check_no_total_row(last_block)


def _check_no_total_row(block: RowBlock) -> None:
    for column in block.cells.values():
        footer_cells = column[-_FOOTER_ROWS:].to_pylist()
        for offset_from_end, cell in enumerate(reversed(footer_cells), start=1):
            if (
                _TOTAL_PATTERN.fullmatch((cell or "").strip())
                and pc.equal(column, cell).true_count == 1
            ):
                raise UsageError(
                    f"{block.describe_row(-offset_from_end)} has '{cell}', "
                    "so it seems to be a summary row. Delete it."
                )


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[Any]:
    encoding = codecs.lookup(encoding).name
    with pa.input_stream(path) as stream:  # decompresses according to the extension
        yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")


def to_arrow_cells(array: Array) -> Any:
    """Converts `array` to an Arrow array with one cell for each row."""
    if array.ndim == 1:
        return pa.array(array)
    tensor_type = pa.fixed_shape_tensor(pa.from_numpy_dtype(array.dtype), array.shape[1:])
    storage = pa.FixedSizeListArray.from_arrays(array.ravel(), tensor_type.storage_type.list_size)
    return pa.ExtensionArray.from_storage(tensor_type, storage)
