"""`dataset=tff`: TensorFlow Federated's SQLite and HDF5 files, read without TensorFlow."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedexp.core.errors import UsageError, suggest_name
from fedexp.core.types.values import Array
from fedexp.data.dataset import DatasetSource
from fedexp.data.io.archives import ARCHIVE_SUFFIXES, unpack_file
from fedexp.data.io.cache import create_scratch_directory
from fedexp.data.io.file_discovery import (
    find_dataset_files,
    find_files,
    has_suffix,
    translate_read_errors,
)
from fedexp.data.tabular.row_blocks import RowBlock, to_arrow_cells
from fedexp.data.tabular.table_scan import ColumnRoles
from fedexp.data.tabular.type_inference import ParseOptions
from fedexp.data.tabular.typed_table import create_table_source
from fedexp.data.text import TokenizerConfig

_HDF5_SUFFIXES = (".h5", ".hdf5")
_ROWS_PER_BLOCK = 2048
# A tf.train.Example has no shapes and no uint8 type, so images are known by name and size.
_IMAGE_SHAPES = {("pixels", 784): (28, 28, 1), ("image", 3072): (32, 32, 3)}
_EXAMPLE_DESCRIPTOR = """name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "ints" number: 3 type_name: "Ints" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: 3 type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }"""

_RowBatches = Iterator[tuple[Sequence[str], Mapping[str, Array]]]


def read_tff(
    path: Path,
    test_path: Path | None = None,
    split: str = "train",
    test_split: str | None = "test",
    features: Sequence[str] | None = None,
    label: str | None = "label",
    *,
    test_prefix: str = "",
    tokenize: TokenizerConfig | None = None,
    split_hint: str = "Set dataset.split or dataset.test_split, which may be null.",
) -> DatasetSource:
    """Returns the source of a dataset in TensorFlow Federated's formats.

    Args:
        path: An SQLite or HDF5 file, an archive, a directory or a glob.
        test_path: The test files, if `path` does not include them.
        split: The training split: a `split_name` in SQLite, or the end of an HDF5 file's stem.
        test_split: The test split, or None if there is none.
        features: The feature names. The default is all except `label`.
        label: The label's name. If None, a text feature predicts its next token.
        test_prefix: Prepended to test client ids that only coincide with training client ids.
        tokenize: The dataset's default tokenizer settings.
        split_hint: Ends the error message for a missing split.
    """
    suffixes = ".sqlite", ".sqlite.lzma", *_HDF5_SUFFIXES, *ARCHIVE_SUFFIXES
    train, test, _ = find_dataset_files(path, test_path, suffixes, split_name_parts=slice(0))
    is_single_hdf5 = len(train) == 1 and has_suffix(train[0], _HDF5_SUFFIXES)
    read_blocks = partial(_read_blocks, split_hint=split_hint)
    splits = {"train": partial(read_blocks, train, split, "", is_single_hdf5)}
    if test or (test_split and not is_single_hdf5):
        splits["test"] = partial(
            read_blocks, test or train, test_split or split, test_prefix, bool(test)
        )
    parse_options = ParseOptions({"client": "code"})
    roles = ColumnRoles(
        label, "client", None, features, has_class_indices=True, parse_options=parse_options
    )
    settings = "tff", len(train), split, test_split, test_prefix
    return create_table_source([*train, *test], splits, roles, settings, tokenize)


def _read_blocks(
    files: Sequence[Path], split: str, client_prefix: str, reads_all_files: bool, split_hint: str
) -> Iterator[RowBlock]:
    """Yields the rows of `split`. With `reads_all_files`, HDF5 file names need not match it."""
    with create_scratch_directory() as scratch_directory:
        unpacked = [
            find_files(unpack_file(file, scratch_directory), (".sqlite", *_HDF5_SUFFIXES))
            for file in files
        ]
        data_files = [file for members in unpacked for file in members]
        split_files = [
            file
            for file in data_files
            if reads_all_files or not has_suffix(file, _HDF5_SUFFIXES) or file.stem.endswith(split)
        ]
        if not split_files:
            file_names = ", ".join(file.name for file in data_files)
            raise UsageError(
                f"No file's name ends in the split '{split}': {file_names}. {split_hint}"
            )
        for file in split_files:
            next_row_number = 1
            rows = (
                _read_hdf5(file)
                if has_suffix(file, _HDF5_SUFFIXES)
                else _read_sqlite(file, split, split_hint)
            )
            for clients, arrays in rows:
                cells = {name: _convert_to_cells(name, array) for name, array in arrays.items()}
                types = {name: "text" for name in cells if pa.types.is_string(cells[name].type)}
                cells["client"] = pa.array([client_prefix + client for client in clients])
                row_numbers = np.arange(
                    next_row_number, next_row_number := next_row_number + len(clients)
                )
                yield RowBlock(f"{file.name} ({split})", row_numbers, cells, types=types)


def _convert_to_cells(name: str, array: Array) -> Any:
    if array.dtype.kind in "OS":
        return pa.array(
            [encoded.decode(errors="replace") for encoded in array.ravel()], pa.string()
        )
    if shape := _IMAGE_SHAPES.get((name, array[0].size)):
        array = array.reshape(-1, *shape)
        return to_arrow_cells(array.astype(np.uint8 if array.dtype.kind in "iu" else np.float32))
    return to_arrow_cells(array.ravel() if array[0].size == 1 else array)


def _read_sqlite(file: Path, split: str, split_hint: str) -> _RowBatches:
    from google.protobuf.message import DecodeError

    parse_example = _build_example_parser()
    query = "SELECT client_id, serialized_example_proto FROM examples"
    with (
        translate_read_errors(file.name, sqlite3.Error, DecodeError),
        closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as database,
    ):
        cursor = database.execute(f"{query} WHERE split_name = ? ORDER BY rowid", [split])
        if not (rows := cursor.fetchmany(_ROWS_PER_BLOCK)):
            split_names = [
                name for (name,) in database.execute("SELECT DISTINCT split_name FROM examples")
            ]
            raise UsageError(
                f"{file.name} has no split '{split}'. "
                f"{suggest_name(split, split_names)} {split_hint}"
            )
        while rows:
            columns: dict[str, list[Any]] = {}
            for entry in (
                entry
                for _, serialized in rows
                for entry in parse_example(serialized).features.entries
            ):
                columns.setdefault(entry.key, []).append(_get_feature_values(entry.feature))
            for name, values in columns.items():
                if len(values) != len(rows) or len(set(map(len, values))) > 1:
                    raise ValueError(
                        f"the feature '{name}' is missing in some rows, or varies in length."
                    )
            yield [str(client) for client, _ in rows], {n: np.stack(v) for n, v in columns.items()}
            rows = cursor.fetchmany(_ROWS_PER_BLOCK)


def _get_feature_values(feature: Any) -> Array:
    if feature.HasField("bytes"):
        return np.array([b" ".join(feature.bytes.value)], object)
    if feature.HasField("floats"):
        return np.array(feature.floats.value, np.float32)
    return np.array(feature.ints.value, np.int64)


@cache
def _build_example_parser() -> Callable[[bytes], Any]:
    """Returns a parser of serialised `tf.train.Example` messages that needs no TensorFlow."""
    from google.protobuf import descriptor_pb2, message_factory, text_format

    descriptor = text_format.Parse(_EXAMPLE_DESCRIPTOR, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([descriptor])["Example"].FromString  # type: ignore[no-any-return]


def _read_hdf5(file: Path) -> _RowBatches:
    """Yields the rows of several clients at a time, to amortise the overhead of a block."""
    import h5py

    clients: list[str] = []
    columns: dict[str, list[Array]] = {}
    with translate_read_errors(file.name, TypeError, AttributeError), h5py.File(file) as root:
        if "examples" not in root:
            raise UsageError(f"{file.name} has no group 'examples', with a group for each client.")
        for client_number, (client, group) in enumerate(root["examples"].items(), start=1):
            if len(lengths := {len(array) for array in group.values()}) != 1:
                raise UsageError(f"In {file.name}, the features of '{client}' differ in length.")
            clients += [client] * lengths.pop()
            for name, array in group.items():
                columns.setdefault(name, []).append(array[()])
            if len(clients) >= _ROWS_PER_BLOCK or (
                clients and client_number == len(root["examples"])
            ):
                arrays = {
                    name: np.concatenate(client_arrays) for name, client_arrays in columns.items()
                }
                if any(len(array) != len(clients) for array in arrays.values()):
                    raise UsageError(f"In {file.name}, not all clients have the same features.")
                yield clients, arrays
                clients, columns = [], {}
