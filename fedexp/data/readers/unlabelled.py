"""Reads rows for prediction with the parsers that were inferred in training."""

import sys
from collections.abc import Iterator
from math import hypot, log10
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedexp.core.errors import UsageError
from fedexp.data.columns import ChunkedColumns
from fedexp.data.io.cache import open_uncached
from fedexp.data.io.file_discovery import find_files, has_suffix, translate_read_errors
from fedexp.data.preprocessing.encoder import Encoder
from fedexp.data.preprocessing.feature_encodings import ArrayEncoder, NumericEncoder
from fedexp.data.preprocessing.unseen_categories import describe_unseen_values
from fedexp.data.readers.images import IMAGE_SUFFIXES, read_image_blocks
from fedexp.data.readers.table import read_table_blocks
from fedexp.data.tabular.row_blocks import RowBlock, find_column, normalize_header
from fedexp.data.tabular.table_files import TABLE_SUFFIXES, select_table_files
from fedexp.data.tabular.table_scan import ColumnRoles, scan_table
from fedexp.data.tabular.type_inference import ParseOptions
from fedexp.data.tabular.typed_table import ScannedTable


def read_unlabelled(
    rows: Any, encoder: Encoder, encoding: str, sheet: str | None
) -> tuple[ChunkedColumns, dict[str, Any]]:
    """Parses `rows` into the feature columns of `encoder`.

    Args:
        rows: A path, an array, or any argument of `pandas.DataFrame`.
        encoder: The trained model's encoder.
        encoding: The encoding of text files.
        sheet: The sheet to read from each workbook.

    Returns:
        The columns, and each row's origin under the keys `file` and `row`, where they apply.
    """
    names, first_feature = [feature.column for feature in encoder.features], encoder.features[0]
    suffixes = (*TABLE_SUFFIXES, *IMAGE_SUFFIXES, ".npy")
    is_path = isinstance(rows, str | PathLike)
    files = find_files(Path(rows).absolute(), suffixes, "PATH", _select_files) if is_path else []
    if len(files) == 1 and has_suffix(files[0], [".npy"]):
        with translate_read_errors(files[0]):
            rows, files = np.load(files[0], "r"), []
    if (
        isinstance(first_feature, ArrayEncoder)
        and len(names) == 1
        and isinstance(rows, np.ndarray | list)
    ):
        x = np.asarray(rows)
        if first_feature.is_image and x.dtype.kind not in "iu":
            max_pixel = np.iinfo(encoder.get_pixel_dtype(first_feature.column)).max
            raise UsageError(
                f"The model was trained on pixels from 0 to {max_pixel:,}, "
                f"so the input must have an integer dtype, not {x.dtype}."
            )
        return ChunkedColumns.from_array(x, name=first_feature.column), {}
    if not encoder.parser_specs:
        raise UsageError("The model was trained on arrays, so pass an array or a .npy file.")
    image_files = [file for file in files if has_suffix(file, IMAGE_SUFFIXES)]
    origins: dict[str, list[Any]] = {"file": list(map(str, image_files))} if image_files else {}

    def read_blocks() -> Iterator[RowBlock]:
        if image_files:
            yield from read_image_blocks(image_files, names[0])
        for file in () if image_files else files:
            for block in read_table_blocks(file, names, encoding, sheet):
                if len(files) > 1:
                    origins.setdefault("file", []).extend([str(file)] * len(block.row_numbers))
                origins.setdefault("row", []).extend(block.row_numbers.tolist())
                yield block
        if not files:
            yield _convert_to_block(rows, names)

    magnitudes = {
        feature.column: log10(hypot(feature.mean, feature.deviation))
        for feature in encoder.features
        if isinstance(feature, NumericEncoder)
    }
    roles = ColumnRoles(
        features=names,
        parse_options=ParseOptions(parser_specs=encoder.parser_specs, magnitudes=magnitudes),
    )
    table = open_uncached(
        lambda directory: scan_table(directory, {"input": read_blocks}, roles), ScannedTable
    )
    columns = table.get_features("input", names)
    for note in describe_unseen_values(encoder.features, [columns], by_value=True):
        print(note, file=sys.stderr)
    return columns, origins


def _select_files(files: list[Path]) -> list[Path]:
    """Returns the images and arrays among `files` if there are any, or else the tables."""
    array_files = [file for file in files if has_suffix(file, (*IMAGE_SUFFIXES, ".npy"))]
    return array_files or select_table_files(files)[0]


def _convert_to_block(rows: Any, expected_columns: list[str]) -> RowBlock:
    """Converts the in-memory `rows` to a block with `expected_columns`."""
    with translate_read_errors("The table", pa.ArrowException):
        is_one_row = isinstance(rows, dict) and all(map(np.isscalar, rows.values()))
        frame = pd.DataFrame([rows] if is_one_row else rows)
        is_single_unnamed_column = (
            isinstance(frame.columns, pd.RangeIndex)
            and frame.shape[1] == len(expected_columns) == 1
        )
        names = (
            expected_columns
            if is_single_unnamed_column
            else normalize_header(list(map(str, frame.columns)), "The table")
        )
        columns = {
            name: frame.iloc[:, names.index(find_column(name, names, "The table"))]
            for name in expected_columns
        }
        cells = {
            name: pa.table({name: column})[0].combine_chunks() for name, column in columns.items()
        }
    return RowBlock("the table", np.arange(len(frame)) + 1, cells)
