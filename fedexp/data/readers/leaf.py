"""`dataset=leaf`: the JSON files of LEAF (Caldas et al., 2018)."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedexp.core.errors import UsageError
from fedexp.data.dataset import DatasetSource
from fedexp.data.io.file_discovery import find_dataset_files, translate_read_errors
from fedexp.data.tabular.limits import CHUNK_BYTES, check_json_limits
from fedexp.data.tabular.row_blocks import RowBlock
from fedexp.data.tabular.table_scan import ColumnRoles
from fedexp.data.tabular.type_inference import ParseOptions
from fedexp.data.tabular.typed_table import create_table_source

MAX_FILE_BYTES = 2**31  # parsing needs several times a file's size in memory
_ROWS_PER_BLOCK = 4096
_ROW_DEPTH = 4  # the document, user_data, a user, and the list x


def read_leaf(path: Path, test_path: Path | None = None) -> DatasetSource:
    """Returns the source of the LEAF files in `path` and, optionally, `test_path`."""
    train, test, notes = dataset_files = find_dataset_files(path, test_path, [".json"])
    for file in (*train, *test):
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(
                f"{file} exceeds the limit of 2 GiB for a LEAF file. Split it by user."
            )
    parse_options = ParseOptions({"client": "code"})
    roles = ColumnRoles(
        "y", "client", features=["x"], has_class_indices=True, parse_options=parse_options
    )
    splits = {
        split: partial(_read_blocks, files) for split, files in dataset_files.files_by_split.items()
    }
    return create_table_source([*train, *test], splits, roles, ("leaf", len(train)), notes=notes)


def _read_blocks(files: Sequence[Path]) -> Iterator[RowBlock]:
    for file in files:
        with translate_read_errors(file, pa.ArrowException, LookupError, TypeError):
            with file.open("rb") as stream:
                chunks = iter(partial(stream.read, CHUNK_BYTES), b"")
                check_json_limits(chunks, str(file), _ROW_DEPTH)
            clients, x, y = _extract_columns(file, json.loads(file.read_bytes()))
            for start in range(0, len(y), _ROWS_PER_BLOCK):
                rows = slice(start, start + _ROWS_PER_BLOCK)
                cells = {
                    "client": pa.array(clients[rows]),
                    "x": _convert_features(x[rows]),
                    "y": pa.array(y[rows]),
                }
                row_numbers = np.arange(start, start + len(cells["y"])) + 1
                yield RowBlock(str(file), row_numbers, cells, types=_get_declared_types(cells))


def _extract_columns(file: Path, content: Any) -> tuple[list[str], list[Any], list[Any]]:
    """Returns each row's client, x and y from `content`, the parsed JSON of `file`."""
    clients, x, y = [], [], []
    try:
        users = content["users"]
        for user, sample_count in zip(
            users, content.get("num_samples") or [None] * len(users), strict=True
        ):
            rows = content["user_data"][str(user)]
            if len(rows["x"]) != len(rows["y"]) or sample_count not in (None, len(rows["y"])):
                raise UsageError(
                    f"In {file}, the user '{user}' has {len(rows['x'])} rows in x and "
                    f"{len(rows['y'])} in y, and num_samples is {sample_count!r}."
                )
            clients += [str(user)] * len(rows["y"])
            x += rows["x"]
            y += rows["y"]
    except (KeyError, TypeError) as error:
        raise UsageError(
            f"{file} is not a LEAF file, which has 'users', and 'user_data' with x and y for "
            f"each user: {type(error).__name__} {error}."
        ) from error
    return clients, x, y


def _convert_features(rows: list[Any]) -> Any:
    """Converts `rows` to an Arrow array. A Sent140 row is metadata followed by the text."""
    if isinstance(rows[0], list) and rows[0] and isinstance(rows[0][-1], str):
        rows = [row[-1] for row in rows]
    if str(rows[0]).endswith(".jpg") or (isinstance(rows[0], list) and "'" in str(rows[0])[:9]):
        raise ValueError("x must be numbers or text, so CelebA and Reddit are not supported.")
    return (
        pa.array(rows, pa.string())
        if isinstance(rows[0], str)
        else _cast_to_float32(pa.array(rows))
    )


def _cast_to_float32(lists: Any) -> Any:
    def to_float_type(arrow_type: Any) -> Any:
        return (
            pa.list_(to_float_type(arrow_type.value_type))
            if pa.types.is_list(arrow_type)
            else pa.float32()
        )

    return lists.cast(to_float_type(lists.type), safe=False)


def _get_declared_types(cells: dict[str, Any]) -> dict[str, str]:
    string_types = {"x": "text", "y": "code"}
    return {
        name: column_type
        for name, column_type in string_types.items()
        if pa.types.is_string(cells[name].type)
    }
