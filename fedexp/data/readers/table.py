"""`dataset=table`: CSV, TSV, Excel, Parquet and JSON Lines."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from fedexp.core.errors import UsageError
from fedexp.data.dataset import DatasetSource
from fedexp.data.io.file_discovery import (
    find_dataset_files,
    has_suffix,
    strip_split_name,
    translate_read_errors,
)
from fedexp.data.tabular.delimited import read_delimited
from fedexp.data.tabular.json_lines import read_json_lines
from fedexp.data.tabular.parquet import read_parquet
from fedexp.data.tabular.row_blocks import RowBlock
from fedexp.data.tabular.spreadsheets import read_spreadsheet
from fedexp.data.tabular.table_files import (
    DELIMITED_SUFFIXES,
    JSON_LINES_SUFFIXES,
    PARQUET_SUFFIXES,
    SPREADSHEET_SUFFIXES,
    TABLE_SUFFIXES,
    select_table_files,
    strip_extension,
)
from fedexp.data.tabular.table_scan import ColumnRoles
from fedexp.data.tabular.type_inference import ParseOptions
from fedexp.data.tabular.typed_table import create_table_source

# With dataset.client=file, each file is a client, unless it has a column of this name.
FILE_COLUMN = "file"
_DECIMAL_MARKS = {"auto": None, "point": ".", "comma": ","}


def read_table(
    path: Path,
    test_path: Path | None = None,
    client: str | None = None,
    label: str | None = None,
    features: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    group: str | None = None,
    weight: str | None = None,
    types: Mapping[str, str] | None = None,
    decimal: str = "auto",
    dates: str = "auto",
    encoding: str = "utf-8",
    sheet: str | None = None,
    image_size: Sequence[int] | None = None,
) -> DatasetSource:
    """Returns the source of a dataset that is stored in table files.

    Args:
        path: A file, a directory or a glob.
        test_path: The test files, if `path` does not include them.
        client: The column of client ids, or `file` for one client per file.
        label: The label column. If None, a text feature predicts its next token.
        features: The feature columns. The default is every column without another role.
        ignore: Columns to exclude from the default features.
        group: A column whose equal values are kept in one split.
        weight: The column of sample weights.
        types: The type of each column whose type should not be inferred.
        decimal: `point`, `comma` or `auto`.
        dates: `day_first`, `month_first` or `auto`.
        encoding: The encoding of text files.
        sheet: The sheet to read from each workbook.
        image_size: The [height, width] to resize image cells to.
    """
    if features is not None and ignore:
        raise UsageError("dataset.features lists all features, so dataset.ignore has no effect.")
    notes: list[str] = []

    def select_tables(files: list[Path]) -> list[Path]:
        tables, skipped_notes = select_table_files(files)
        notes.extend(skipped_notes)
        return tables

    train, test, split_notes = dataset_files = find_dataset_files(
        path, test_path, TABLE_SUFFIXES, select=select_tables
    )
    if sheet is not None and not any(has_suffix(file, SPREADSHEET_SUFFIXES) for file in train):
        raise UsageError("dataset.sheet is set, but dataset.path names no workbook.")
    date_order = None if dates == "auto" else dates
    parse_options = ParseOptions(
        types or {}, _DECIMAL_MARKS[decimal], date_order, parse_image_size(image_size)
    )
    roles = ColumnRoles(
        label,
        client,
        group,
        features,
        ignore,
        weight,
        has_user_label=True,
        parse_options=parse_options,
    )

    def read_blocks(files: Sequence[Path]) -> Iterator[RowBlock]:
        for file, name in zip(files, _derive_client_names(files, bool(test)), strict=True):
            for block in read_table_blocks(file, roles.required_columns, encoding, sheet):
                if client == FILE_COLUMN and FILE_COLUMN not in block.cells:
                    block.cells[FILE_COLUMN] = pa.repeat(name, len(block.row_numbers))
                    yield block._replace(file_column=FILE_COLUMN)
                else:
                    yield block

    splits = {
        split: partial(read_blocks, files) for split, files in dataset_files.files_by_split.items()
    }
    settings = "table", len(train), encoding, sheet
    return create_table_source(
        [*train, *test], splits, roles, settings, notes=[*notes, *split_notes]
    )


def read_table_blocks(
    file: Path, expected_columns: Collection[str], encoding: str = "utf-8", sheet: str | None = None
) -> Iterator[RowBlock]:
    """Yields the rows of `file` in any table format. `expected_columns` locate the header."""
    with translate_read_errors(file, pa.ArrowException, LookupError):
        if not file.stat().st_size:
            raise UsageError(f"{file} is empty.")
        if has_suffix(file, SPREADSHEET_SUFFIXES):
            yield from read_spreadsheet(file, expected_columns, sheet)
        elif has_suffix(file, PARQUET_SUFFIXES):
            yield from read_parquet(file)
        elif has_suffix(file, JSON_LINES_SUFFIXES):
            yield from read_json_lines(file, encoding)
        elif has_suffix(file, DELIMITED_SUFFIXES):
            yield from read_delimited(file, expected_columns, encoding)
        else:
            raise UsageError(
                f"{file} is not a table. The supported suffixes are {', '.join(TABLE_SUFFIXES)}."
            )


def parse_image_size(image_size: Sequence[int] | None) -> tuple[int, int] | None:
    """Validates `dataset.image_size`, and returns it as a tuple."""
    if image_size is not None and len(image_size) != 2:
        raise UsageError(f"dataset.image_size must be [HEIGHT,WIDTH], but it is {image_size}.")
    return None if image_size is None else (image_size[0], image_size[1])


def _derive_client_names(files: Sequence[Path], has_test_files: bool) -> list[str]:
    """Names each of `files` by the path components that distinguish it from the others."""
    paths = [strip_extension(file).parts for file in files]
    if has_test_files:
        paths = [tuple(filter(None, map(strip_split_name, components))) for components in paths]
    if len(paths) == 1:
        return [paths[0][-1]]
    common_components = set(enumerate(paths[0])).intersection(*map(enumerate, paths))
    names = [
        "/".join(part for index, part in enumerate(path) if (index, part) not in common_components)
        for path in paths
    ]
    return [name or path[-1] for name, path in zip(names, paths, strict=True)]
