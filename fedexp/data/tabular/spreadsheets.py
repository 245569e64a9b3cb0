"""Reads Excel and OpenDocument workbooks."""

import datetime
import re
import zipfile
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from fedexp.core.errors import UsageError, suggest_name
from fedexp.data.io.file_discovery import has_suffix, translate_read_errors
from fedexp.data.tabular.limits import CHUNK_BYTES, MAX_ROW_BYTES, raise_row_size_error
from fedexp.data.tabular.row_blocks import (
    HEADER_SEARCH_ROWS,
    NativeFloat,
    RowBlock,
    build_string_blocks,
    check_header,
    drop_empty_rows,
    normalize_header,
    score_header,
)
from fedexp.data.tabular.shared_strings import check_shared_string_bytes

_MIN_DATA_ROWS = 5
MAX_WORKBOOK_BYTES = 2**30  # unpacked
MAX_SHEET_CELLS = 10**8  # of a sheet's used range, all of which is held in memory


def read_spreadsheet(
    path: Path, expected_columns: Collection[str], sheet: str | None
) -> Iterator[RowBlock]:
    """Yields the rows of `sheet`, or if it is None, of the sheet with `expected_columns`."""
    with translate_read_errors(path, CalamineError):
        _check_workbook_size(path)
        _check_text_sizes(path)
        check_shared_string_bytes(path, MAX_WORKBOOK_BYTES)
        workbook = CalamineWorkbook.from_path(path)
        if sheet is not None and sheet not in workbook.sheet_names:
            raise UsageError(
                f"{path} has no sheet '{sheet}'. {suggest_name(sheet, workbook.sheet_names)}"
            )
        has_merged_cells = not has_suffix(path, [".ods", ".xlsb"])  # unsupported by calamine
        sheets = {
            n: workbook.get_sheet_by_name(n, load_merged_cells=has_merged_cells)
            for n in workbook.sheet_names
        }
    scores = {
        name: [
            score_header(row, expected_columns)
            for _, row in islice(_iterate_rows(candidate), HEADER_SEARCH_ROWS)
        ]
        for name, candidate in sheets.items()
        if candidate.height and sheet in (None, name)
    }
    if not scores:
        raise UsageError(f"{path} is empty.")
    best_score = max(map(max, scores.values()))
    name = next(name for name, row_scores in scores.items() if max(row_scores) == best_score)
    matching_sheets = [
        name for name, row_scores in scores.items() if max(row_scores)[0] == best_score[0]
    ]
    if len(matching_sheets) > 1 and best_score[0]:
        raise UsageError(
            f"The sheets {', '.join(matching_sheets)} of {path} all have the expected columns. Set "
            "dataset.sheet, or save each sheet as a separate file."
        )
    rows = islice(_iterate_rows(sheets[name]), scores[name].index(max(scores[name])), None)
    header = next(rows)[1]
    check_header(header, expected_columns, str(path))
    names = normalize_header(header, str(path))
    skipped_sheets = [other for other in scores if other != name]
    if similar_sheets := [
        other for other in skipped_sheets if _resembles_table(sheets[other], header)
    ]:
        raise UsageError(
            f"{path} has rows like those of the sheet '{name}' under other column names in the "
            f"sheet{'s' * (len(similar_sheets) > 1)} {', '.join(map(repr, similar_sheets))}. "
            "Save each sheet as a file with the same column names, or read only one with "
            "dataset.sheet."
        )
    note = f"The sheet '{name}' of {path} is read, and not {', '.join(map(repr, skipped_sheets))}."
    for block in drop_empty_rows(build_string_blocks(str(path), names, rows)):
        yield block._replace(notes=[note] * bool(skipped_sheets))


def _resembles_table(sheet: Any, header: list[str]) -> bool:
    """Whether `sheet` has half of `header`, or numeric rows of a similar width."""
    width = sum(bool(cell.strip()) for cell in header)
    rows = [row for _, row in islice(_iterate_rows(sheet), HEADER_SEARCH_ROWS)]
    if any(2 * score_header(row, header)[0] >= max(width, 3) for row in rows):
        return True
    wide_rows = [row for row in rows if sum(map(bool, row)) >= max(2, 0.75 * width)]
    return sum(any(cell[:1].isdigit() for cell in row) for row in wide_rows) >= _MIN_DATA_ROWS


def _iterate_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yields (row number, cells). A vertically merged cell is repeated in each of its rows."""
    merged_columns_by_row: dict[int, list[int]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in range(top + 1, min(bottom, sheet.end[0]) + 1):
            merged_columns_by_row.setdefault(row, []).append(left - sheet.start[1])
    previous_row: list[str] = []
    for index, cells in enumerate(sheet.iter_rows()):
        texts = list(map(_format_cell, cells))
        for column in merged_columns_by_row.get(index, ()):
            if 0 <= column < len(texts):
                texts[column] = previous_row[column]
        yield index + 1, (previous_row := texts)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0") if cell.is_integer() else NativeFloat(cell)
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


def _check_text_sizes(path: Path) -> None:
    """Finds an oversized cell in the XML stream, before calamine holds several copies of it."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as workbook:
        for member in workbook.infolist():
            if member.file_size <= MAX_ROW_BYTES or not member.filename.endswith(".xml"):
                continue
            with workbook.open(member) as stream:
                text_bytes = 0
                while chunk := stream.read(CHUNK_BYTES):
                    if text_bytes + len(chunk.partition(b"<")[0]) > MAX_ROW_BYTES:
                        raise_row_size_error(f"A cell of {path}")
                    _, tag_start, tail = chunk.rpartition(b"<")
                    text_bytes = len(tail) + (0 if tag_start else text_bytes)


def _check_workbook_size(path: Path) -> None:
    cell_count, byte_count = 0, path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as workbook:
            byte_count = sum(member.file_size for member in workbook.infolist())
            for name in (name for name in workbook.namelist() if "worksheets/" in name):
                range_end = re.search(rb'ref="\w+:([A-Z]+)(\d+)"', workbook.open(name).read(2000))
                letters, row_count = range_end.groups() if range_end else (b"", b"0")
                column_count = sum((c - 64) * 26**i for i, c in enumerate(reversed(letters)))
                cell_count = max(cell_count, column_count * int(row_count))
    if byte_count > MAX_WORKBOOK_BYTES or cell_count > MAX_SHEET_CELLS:
        raise UsageError(
            f"{path} exceeds the limits for a workbook: 1 GiB unpacked, and "
            f"{MAX_SHEET_CELLS:,} cells in a sheet's used range. Save the table as CSV."
        )
