"""Bounds the memory for decoding a Parquet file, which may far exceed its size on disk."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fedexp.core.errors import UsageError
from fedexp.data.io.archives import MAX_EXPANSION
from fedexp.data.tabular.image_cells import is_encoded_file_type
from fedexp.data.tabular.limits import (
    MAX_BLOCK_BYTES,
    MAX_NESTING_DEPTH,
    MAX_ROW_BYTES,
    raise_nesting_error,
    raise_row_size_error,
)

_SMALL_DICTIONARY_BYTES = 2**12  # smaller dictionaries are not inspected


def check_schema_depth(path: Path, schema: Any) -> None:
    types = schema.types
    for _ in range(MAX_NESTING_DEPTH):
        types = [parent.field(i).type for parent in types for i in range(parent.num_fields)]
    if types:
        raise_nesting_error(f"The schema of {path}")


def compute_max_batch_rows(path: Path, file: Any) -> int:
    """Returns how many rows decode to about `MAX_BLOCK_BYTES`. Raises if a row cannot fit."""
    schema = file.schema_arrow
    image_prefixes = tuple(f"{field.name}." for field in schema if is_encoded_file_type(field.type))
    flat_names = set(schema.names)
    max_row_bytes = 1
    for group_index in range(file.num_row_groups):
        group, row_bytes = file.metadata.row_group(group_index), 0
        for column_index in range(group.num_columns if group.num_rows else 0):
            chunk = group.column(column_index)
            name, size = chunk.path_in_schema, chunk.total_uncompressed_size
            value_bytes = max(size, chunk.num_values) // group.num_rows
            _check_expansion(path, chunk)
            if not f"{name}.".startswith(image_prefixes):
                is_text = chunk.physical_type == "BYTE_ARRAY" and name in flat_names
                if is_text and chunk.has_dictionary_page and size > _SMALL_DICTIONARY_BYTES:
                    max_value_bytes = _measure_longest_dictionary_value(
                        path, file, group_index, name
                    )
                    value_bytes = max(value_bytes, max_value_bytes)
                if value_bytes > MAX_ROW_BYTES:
                    raise_row_size_error(f"A value in column '{name}' of {path}")
            row_bytes += value_bytes
        max_row_bytes = max(max_row_bytes, row_bytes)
    return max(1, MAX_BLOCK_BYTES // max_row_bytes)


def _check_expansion(path: Path, chunk: Any) -> None:
    """Limits the compression ratio of `chunk`, since a page is decompressed all at once."""
    limit = max(MAX_BLOCK_BYTES, MAX_EXPANSION * chunk.total_compressed_size)
    if chunk.total_uncompressed_size > limit:
        raise UsageError(
            f"Column '{chunk.path_in_schema}' of {path} decompresses to "
            f"{chunk.total_uncompressed_size >> 20:,} MiB, which exceeds the limit of "
            f"{MAX_EXPANSION:,} times its stored size. Check for a cell over the limit of "
            f"{MAX_ROW_BYTES >> 20} MiB for a row."
        )


def _measure_longest_dictionary_value(path: Path, file: Any, group_index: int, name: str) -> int:
    """Returns the bytes of the longest dictionary value, which decoding copies into each row."""
    with pa.parquet.ParquetFile(
        path, metadata=file.metadata, read_dictionary=[name], pre_buffer=False, buffer_size=2**20
    ) as encoded_file:
        column = next(encoded_file.iter_batches(1, [group_index], [name])).column(0)
    if not pa.types.is_dictionary(column.type):
        return 0
    return int(pc.max(pc.binary_length(column.dictionary)).as_py() or 0)
