"""Writes encoded rows, which arrive in file order, to client stores on disk, and opens those."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from fedexp.core.client_store import ALIGNMENT
from fedexp.core.errors import UsageError
from fedexp.core.types.values import Array
from fedexp.data.grouping import argsort_stable
from fedexp.data.holdout import DataSplit
from fedexp.data.io.cache import check_disk_space
from fedexp.data.store import Store

_INDEX_FILE = "stores.json"


def write_stores(
    directory: Path,
    chunks: Iterable[Mapping[str, Array]],
    row_count: int,
    splits: Mapping[str, DataSplit],
) -> None:
    """Writes a store for each of `splits`, from `chunks` with `row_count` rows in total.

    Each column is one file in `directory`, and each store is a range of rows in those files.
    """
    # `destinations` and `stores` are hashed, so their layout is part of the data fingerprint.
    destinations, stores, file_row_count = np.full(row_count, -1), {}, 0
    for name, (rows, partition) in splits.items():
        rows_by_client = rows[argsort_stable(partition.owners)]
        destinations[rows_by_client] = np.arange(file_row_count, file_row_count + len(rows))
        sizes = np.bincount(partition.owners, minlength=len(partition.ids))
        np.save(directory / f"{name}.npy", sizes)
        stores[name] = {"start": file_row_count, "ids": list(partition.ids)}
        file_row_count += -(-len(rows) // ALIGNMENT) * ALIGNMENT
    column_digests = _scatter_chunks(directory, chunks, destinations, file_row_count)
    digest = hashlib.sha256(destinations.data)
    digest.update(json.dumps([column_digests, stores]).encode())
    for name in splits:
        digest.update((directory / f"{name}.npy").read_bytes())
    index = {"columns": list(column_digests), "content": digest.hexdigest(), "stores": stores}
    (directory / _INDEX_FILE).write_text(json.dumps(index))


def open_stores(directory: Path) -> dict[str, Store]:
    """Returns the memory-mapped stores in `directory` by split name."""
    index = json.loads((directory / _INDEX_FILE).read_bytes())
    columns = {
        name: np.load(directory / f"{column_index}.npy", "r")
        for column_index, name in enumerate(index["columns"])
    }
    stores: dict[str, Store] = {}
    for split_name, entry in index["stores"].items():
        sizes, ids = np.load(directory / f"{split_name}.npy"), entry["ids"]
        rows = slice(entry["start"], entry["start"] + sizes.sum())
        split_columns = {name: np.asarray(column[rows]) for name, column in columns.items()}
        fingerprint = hashlib.sha256(f"{split_name}{index['content']}".encode()).hexdigest()[:16]
        reusable_indexes = (
            store.id_index for store in stores.values() if store.client_names == ids
        )
        stores[split_name] = Store(split_columns, sizes, next(reusable_indexes, ids), fingerprint)
    return stores


def _scatter_chunks(
    directory: Path, chunks: Iterable[Mapping[str, Array]], destinations: Array, file_row_count: int
) -> dict[str, str]:
    """Writes row `i` to the row `destinations[i]` of each column's file, or skips it if that is -1.

    A client's rows keep their order, so the writes have good locality.

    Returns:
        The SHA-256 of each column.
    """
    digests, row_specs, start = {}, {}, 0
    for chunk in chunks:
        chunk_destinations = destinations[start : start + len(next(iter(chunk.values())))]
        start, is_stored = start + len(chunk_destinations), chunk_destinations >= 0
        for column_index, (name, values) in enumerate(chunk.items()):
            path, values = directory / f"{column_index}.npy", np.ascontiguousarray(values)
            values = values.astype(str) if values.dtype == object else values
            if name not in digests:
                row_specs[name] = values.shape[1:], values.dtype
                digests[name] = hashlib.sha256(str(row_specs[name]).encode())
                check_disk_space(directory, file_row_count * values[:1].nbytes, "The client store")
                open_memmap(path, "w+", values.dtype, (file_row_count, *values.shape[1:]))
            row_shape, dtype = row_specs[name]
            if values.shape[1:] != row_shape or not np.can_cast(values.dtype, dtype, "same_kind"):
                raise UsageError(
                    f"In the column {name}, training rows have the dtype {dtype} and the shape "
                    f"{row_shape}, but test rows have {values.dtype} and {values.shape[1:]}."
                )
            digests[name].update(values.data)
            stored_values = values if is_stored.all() else values[is_stored]
            # A new mapping for each chunk keeps the written pages out of the resident set.
            open_memmap(path, "r+")[chunk_destinations[is_stored]] = stored_values
    return {name: digest.hexdigest() for name, digest in digests.items()}
