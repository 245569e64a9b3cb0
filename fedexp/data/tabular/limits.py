"""The size limits that every table reader enforces, and their error messages."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NoReturn, TextIO

import numpy as np
import pyarrow as pa

from fedexp.core.errors import UsageError

MAX_ROW_BYTES = 2**23
MAX_NESTING_DEPTH = 32
MAX_BLOCK_BYTES = 2**26  # of decoded cells, regardless of the row count
CHUNK_BYTES = 2**20

_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1
_IS_DELIMITER = bytes(byte in b'[]{}"' for byte in range(256))


def raise_row_size_error(location: str) -> NoReturn:
    raise UsageError(
        f"{location} exceeds the limit of {MAX_ROW_BYTES >> 20} MiB for a row. "
        "Shorten or delete its largest cell."
    )


def raise_nesting_error(location: str) -> NoReturn:
    raise UsageError(
        f"{location} exceeds the limit of {MAX_NESTING_DEPTH} levels of nested lists and objects."
    )


def read_bounded_lines(file: TextIO, file_name: str, first_line_number: int = 1) -> Iterator[str]:
    """Yields the lines of `file`, without ever buffering more than `MAX_ROW_BYTES` characters."""
    for line_number in count(first_line_number):
        if not (line := file.readline(MAX_ROW_BYTES + 1)):
            return
        if len(line) > MAX_ROW_BYTES:
            raise_row_size_error(f"Line {line_number:,} of {file_name}")
        yield line


def find_oversized_row(columns: Sequence[Any]) -> int | None:
    """Returns the index of the first row of these Arrow arrays that exceeds `MAX_ROW_BYTES`."""
    if sum(column.nbytes for column in columns) <= MAX_ROW_BYTES:
        return None
    # A slice of a dictionary array would count the whole dictionary.
    columns = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in columns]
    if (middle := len(columns[0]) // 2) == 0:
        return 0 if sum(column.nbytes for column in columns) > MAX_ROW_BYTES else None
    if (index := find_oversized_row([column[:middle] for column in columns])) is not None:
        return index
    index = find_oversized_row([column[middle:] for column in columns])
    return None if index is None else middle + index


def check_json_limits(chunks: Iterable[bytes], location: str, row_depth: int = 0) -> None:
    """Checks JSON text before it is parsed, in memory proportional to one chunk.

    Each string, and each list or object nested deeper than `row_depth`, counts as a row.
    """
    depth, in_string, row_bytes, pending_escape = 0, False, 0, b""
    for chunk in chunks:
        text = (pending_escape + chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        pending_escape = b"\\" * text.endswith(b"\\")
        offsets = np.flatnonzero(np.frombuffer(text.translate(_IS_DELIMITER), bool))
        delimiters = np.frombuffer(text, np.uint8)[offsets]
        # Entry 0 is the state before the chunk, and entry i the state after delimiter i.
        quoted = np.logical_xor.accumulate(np.append(in_string, delimiters == ord('"')))
        depths = np.append(depth, _DEPTH_STEPS[delimiters] * ~quoted[1:]).cumsum()
        if depths.max() > MAX_NESTING_DEPTH:
            raise_nesting_error(location)
        in_row = quoted | (depths > row_depth)
        totals = row_bytes + (np.diff(offsets, prepend=0, append=len(text)) * in_row).cumsum()
        sizes = totals - np.maximum.accumulate(totals * ~in_row)
        if sizes.max() > MAX_ROW_BYTES:
            raise_row_size_error(f"A value in {location}")
        depth, in_string, row_bytes = depths[-1], quoted[-1], sizes[-1]
