"""Reads JSON Lines files, with one object per line. An absent key is a missing value."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedexp.core.errors import UsageError
from fedexp.data.tabular.limits import (
    CHUNK_BYTES,
    MAX_NESTING_DEPTH,
    check_json_limits,
    read_bounded_lines,
)
from fedexp.data.tabular.row_blocks import (
    MIN_BLOCK_ROWS,
    NativeFloat,
    RowBlock,
    check_column_count,
    normalize_header,
    open_text,
)

_BLOCK_CHARACTERS = 2**22
_MAX_BLOCK_CELLS = 2**22
# Numbers are kept as strings, so that they are parsed like CSV cells.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=NativeFloat, parse_constant=str)


def read_json_lines(path: Path, encoding: str) -> Iterator[RowBlock]:
    column_paths: set[tuple[str, ...]] = set()
    records: dict[int, dict[str, Any]] = {}
    block_size = 0
    with open_text(path, encoding) as file:
        for line_number, line in enumerate(read_bounded_lines(file, str(path)), start=1):
            if line.strip():
                records[line_number] = _parse_record(path, line_number, line)
            block_size += len(line)
            if block_size > _BLOCK_CHARACTERS:
                yield from _build_blocks(path, records, column_paths)
                records, block_size = {}, 0
    yield from _build_blocks(path, records, column_paths)


def _build_blocks(
    path: Path, records: Mapping[int, dict[str, Any]], column_paths: set[tuple[str, ...]]
) -> Iterator[RowBlock]:
    """Yields `records` as dense blocks of bounded size, and adds their keys to `column_paths`."""
    row_numbers, values = np.array(list(records)), list(records.values())
    _collect_column_paths(values, (), column_paths)
    check_column_count(len(column_paths), str(path))
    block_row_count = max(MIN_BLOCK_ROWS, _MAX_BLOCK_CELLS // max(1, len(column_paths)))
    for start in range(0, len(values), block_row_count):
        block = RowBlock(str(path), row_numbers[start : start + block_row_count], {})
        native_columns: set[str] = set()
        cells = _build_columns(values[start : start + block_row_count], block, native_columns)
        yield block._replace(cells=cells, native_columns=native_columns)


def _collect_column_paths(
    records: Sequence[Mapping[str, Any]], parent: tuple[str, ...], paths: set[tuple[str, ...]]
) -> None:
    children: dict[str, list[Any]] = {}
    for record in records:
        if dict in map(type, record.values()):
            for key, value in record.items():
                if isinstance(value, dict):
                    children.setdefault(key, []).append(value)
    paths.update((*parent, key) for key in set[str]().union(*records) - children.keys())
    for key, nested_records in children.items():
        _collect_column_paths(nested_records, (*parent, key), paths)


def _parse_record(path: Path, line_number: int, line: str) -> dict[str, Any]:
    if line.count("[") + line.count("{") > MAX_NESTING_DEPTH:
        starts = range(0, len(line), CHUNK_BYTES)
        chunks = (line[start : start + CHUNK_BYTES].encode() for start in starts)
        check_json_limits(chunks, f"Line {line_number:,} of {path}")
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"Line {line_number:,} of {path} is not a JSON object ({error.msg}): "
            f"{line.strip()[:60]!r}."
        ) from error
    if not isinstance(record, dict):
        raise UsageError(
            f"Line {line_number:,} of {path} is not a JSON object. Each line must be one."
        )
    return record


def _build_columns(
    records: Sequence[Mapping[str, Any]],
    block: RowBlock,
    native_columns: set[str],
    prefix: str = "",
) -> dict[str, Any]:
    """Converts `records` to Arrow columns, and adds those with floats to `native_columns`.

    The keys of a nested object become columns such as `address.city`.
    """
    keys = list(dict.fromkeys(key for record in records for key in record))
    cells: dict[str, Any] = {}
    for key, name in zip(keys, normalize_header(keys, block.file), strict=True):
        values = [record.get(key) for record in records]
        value_types = set(map(type, values)) - {type(None)}
        if value_types == {dict}:
            cells |= _build_columns(
                [value or {} for value in values], block, native_columns, f"{prefix}{name}."
            )
            continue
        if value_types == {list}:
            with suppress(pa.ArrowException):
                cells[prefix + name] = pa.array(values)
                continue
        if NativeFloat in value_types:
            native_columns.add(prefix + name)
        strings = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
        cells[prefix + name] = pa.array(strings, pa.string())
    return cells
