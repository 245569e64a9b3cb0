"""Reads Parquet files, including Hive partitions and Hugging Face class labels."""

import json
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fedexp.data.columns import normalize_column_name
from fedexp.data.tabular.image_cells import is_encoded_file_type
from fedexp.data.tabular.parquet_limits import check_schema_depth, compute_max_batch_rows
from fedexp.data.tabular.row_blocks import (
    BLOCK_CELLS,
    MIN_BLOCK_ROWS,
    RowBlock,
    check_row_sizes,
    normalize_header,
)

_BLOCK_BYTES = 2**22


def read_parquet(path: Path) -> Iterator[RowBlock]:
    with pa.parquet.ParquetFile(path, pre_buffer=False, buffer_size=_BLOCK_BYTES) as file:
        schema, next_row_number = file.schema_arrow, 1
        check_schema_depth(path, schema)
        names = normalize_header(schema.names, str(path))
        hugging_face_metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        feature_specs = hugging_face_metadata.get("info", {}).get("features", {})
        rows_per_block_bytes = _BLOCK_BYTES * file.metadata.num_rows // path.stat().st_size
        batch_row_count = max(
            1,
            min(
                rows_per_block_bytes * (1 + len(names) // 256),
                max(MIN_BLOCK_ROWS, BLOCK_CELLS // len(names)),
            ),
        )
        partition_directories = takewhile(lambda name: "=" in name, reversed(path.parent.parts))
        partition_values = dict(name.split("=", 1) for name in partition_directories)
        for batch in file.iter_batches(min(batch_row_count, compute_max_batch_rows(path, file))):
            columns = map(_decode_class_labels, batch.columns, map(feature_specs.get, schema.names))
            row_numbers = np.arange(
                next_row_number, next_row_number := next_row_number + len(batch)
            )
            cells = {
                normalize_column_name(key): pa.repeat(unquote(value), len(batch))
                for key, value in partition_values.items()
            }
            block = RowBlock(str(path), row_numbers, cells | dict(zip(names, columns, strict=True)))
            # Images are limited by their pixel count instead.
            check_row_sizes(block, [c for c in batch.columns if not is_encoded_file_type(c.type)])
            yield block


def _decode_class_labels(column: Any, feature_spec: Any) -> Any:
    """Converts `column` to an ordered dictionary of names if `feature_spec` is a ClassLabel."""
    if not isinstance(feature_spec, dict) or feature_spec.get("_type") != "ClassLabel":
        return column
    indices = pc.if_else(pc.less(column, 0), None, column)  # -1 marks a row without a label
    return pa.DictionaryArray.from_arrays(indices, feature_spec["names"], ordered=True)
